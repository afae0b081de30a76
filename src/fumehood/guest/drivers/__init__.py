"""The programs that run cells, one for each language. They are sent as text.

Only Python's is in the guest's bundle too, so that a fork need not compile it. Each has a socket on
descriptor 3. A cell arrives there as a line, "LENGTH ROOM", and then its code, where ROOM is how
many characters of a text are worth sending back. Further words on that line are changes to the
environment, in hex: NAME=VALUE, or NAME to remove it. A last one that starts with "!" is Python
to run first. (Bash gets a command line instead.) The driver answers in lines, with DATA in base64:

    display MIME DATA    a new display
    also MIME DATA       the same one in another format
    text KEY DATA        the value, or an error's name, message or traceback
    = CODE               the cell has ended, and has written all its output

SIGINT stops the cell that is running, and does nothing between cells.
"""
