"""The host's side of a sandbox's network. Each connection is a channel, and is decided here.

policy, addresses, paths, sniff, masking     decisions, with no I/O
gate          one sandbox's firewall: the policy in force, the caps, the live connections
connection    one client: TLS, HTTP or neither, and so a tunnel or a relay
relay         HTTP, request by request
route, dial   where a connection leads, and how it gets there
pipes, tls    byte streams over channels, sockets and TLS, and each sandbox's share of the loop
"""
