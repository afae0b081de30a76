"""Runs a Compose file's services as sandboxes, with no engine.

`reading` gives the document, `services` says what it asks for, and `project` starts that.
"""
