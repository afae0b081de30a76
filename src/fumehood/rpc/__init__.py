"""Using a sandbox whose supervisor lives in another process, over any byte stream.

line        a byte stream that outlives its connections
peer        calls in both directions over a line
plain       what a call may carry, and the checks on it
messages    the operations of a session itself, beside those of `ops`
service     the serving side: takes connections, and keeps a session for each client
session     one client's sandbox and its life, and the entrance to it
connection  the client's side: dials, and dials again
proxy       stands in for a supervisor and its entrance
"""
