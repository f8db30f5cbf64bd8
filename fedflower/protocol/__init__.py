"""The typed messages between clients and server, and the progress events from server to command."""
