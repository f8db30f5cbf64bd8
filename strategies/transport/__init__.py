"""How models travel: messages, their delivery, compression on the way, and the count of their bytes."""
