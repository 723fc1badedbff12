"""An HTTPS probe that presents a client certificate. Like a kubelet, it does not verify the server."""

import ssl
import sys
from http.client import HTTPSConnection

host, port, path, folder = sys.argv[1:]
context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
context.check_hostname = False
context.verify_mode = ssl.CERT_NONE
context.load_cert_chain(f"{folder}/tls.crt", f"{folder}/tls.key")
connection = HTTPSConnection(host, int(port), timeout=10, context=context)
connection.request("GET", path)
response = connection.getresponse()
if response.status != 200:
    sys.exit(f"{response.status} {response.read().decode()}")
