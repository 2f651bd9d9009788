import subprocess


def make_certificate(directory):
    """Write the files `cert` and `key` to `directory`: a self-signed certificate for 127.0.0.1."""
    arguments = "req -x509 -newkey rsa:2048 -nodes -keyout key -out cert -subj /CN=lab"
    command = ["openssl", *arguments.split(), "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run(command, cwd=directory, check=True, capture_output=True)
