"""A mock API on the host's loopback: loopback.py ADDRESS PORT UID [PEM].

It prints `ready`, and then the Authorization header of each request, which it also echoes to the client.
"""

import http.server
import os
import socket
import ssl
import sys


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        print(self.headers["Authorization"], flush=True)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(self.headers["Authorization"].encode())


address, port, uid, *pem = sys.argv[1:]
http.server.HTTPServer.address_family = socket.AF_INET6 if ":" in address else socket.AF_INET
# The socket is made by root, so that only the process that accepts a connection shows the real owner.
server = http.server.HTTPServer((address, int(port)), Handler, bind_and_activate=False)
server.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
server.socket.bind(server.server_address)
server.socket.listen()
if pem:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(*pem)
    server.socket = context.wrap_socket(server.socket, server_side=True)
os.setuid(int(uid))
print("ready", flush=True)
server.serve_forever()
