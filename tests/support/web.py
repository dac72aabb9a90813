import http.client
from pathlib import Path
from urllib.parse import urlsplit


def fetch(cluster, path, secret=None, method="GET"):
    """Returns the status and the body. With no `secret` it asks as the admin."""
    secret = Path(cluster.info["token_file"]).read_text() if secret is None else secret
    connection = http.client.HTTPConnection(urlsplit(cluster.info["http_url"]).netloc, timeout=60)
    connection.request(method, path, headers={"Authorization": f"Bearer {secret}"})
    response = connection.getresponse()
    return response.status, response.read().decode()
