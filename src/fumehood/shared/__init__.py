"""What both the host and the guest run. It needs only Python 3.8 and its standard library."""
