"""What a private run spends, and what it promises."""
