"""The server's side of a survey. `protocol/survey.py` has the requests and their findings."""
