import ctypes
import os
import socket

server, client = socket.socket(socket.AF_UNIX), socket.socket(socket.AF_UNIX)
server.bind("service.sock")
server.listen()
client.connect("service.sock")
memory = ctypes.CDLL(None).memfd_create(b"message", 0)  # conda's Python has none of its own.
os.write(memory, b"passed")
socket.send_fds(client, [b"."], [memory])
_, (received,), _, _ = socket.recv_fds(server.accept()[0], 1, 1)
print(os.pread(received, 100, 0).decode())
# prints: passed
