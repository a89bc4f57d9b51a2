"""Real ssh inside a lab: an sshd on each node, and keys that are made for the occasion."""

import shutil

from lab import config, installed

DIRECTORY = "/etc/lab-ssh"
# First on the PATH of a command that comes by ssh, and each node's own.
NODE_BIN = "/run/bin"
FIRST_PORT = 2200
# Each is the lab's own loopback. No sshd listens for "down", and "hung" has one that is stopped.
OTHERS = {"down1": 2301, "down2": 2301, "hung": 2302, "login": 2303}


def start_ssh(lab, *users):
    (top := lab.path(None, DIRECTORY)).mkdir()
    for name in ("host", *(user.name for user in users)):
        lab.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", f"{DIRECTORY}/{name}"])
    for user in users:
        shutil.chown(top / user.name, user.uid)
    (top / "known").write_text(f"lab {(top / 'host.pub').read_text()}")
    ports = {node: FIRST_PORT + number for number, node in enumerate(lab.nodes)}
    hosts = ports | {config.hostname(node): port for node, port in ports.items()} | OTHERS
    (top / "client").write_text(
        "".join(f"Host {host}\nPort {port}\n" for host, port in hosts.items())
        + f"Host *\nHostName 127.0.0.1\nHostKeyAlias lab\nUserKnownHostsFile {DIRECTORY}/known\n"
        + f"IdentityFile {DIRECTORY}/%u\nIdentitiesOnly yes\nKexAlgorithms curve25519-sha256\n"
    )
    (top / "server").write_text(
        f"ListenAddress 127.0.0.1\nHostKey {DIRECTORY}/host\nAuthorizedKeysFile {DIRECTORY}/%u.pub\n"
        f"AuthenticationMethods publickey\nStrictModes no\nPidFile none\n"
        f"SetEnv PATH={NODE_BIN}:{installed.PATH}\n"
    )
    # Without PAM, sshd lets nobody into an account whose password is locked.
    lab.run(["usermod", "--password", "*", "root"])
    shutil.rmtree(settings := lab.path(None, "/etc/clustershell"), ignore_errors=True)
    settings.mkdir()
    (settings / "clush.conf").write_text(
        f"[Main]\nconnect_timeout: 120\nssh_options: -F {DIRECTORY}/client\n"
    )
    for node, port in ports.items():
        # The machine's own home for root has no place in the lab.
        lab.run(["mount", "-t", "tmpfs", "tmpfs", "/root"], node)
        lab.run(["mkdir", "/run/sshd", NODE_BIN], node)
        start_sshd(lab, node, port)


def start_sshd(lab, node, port):
    """It ends with the lab."""
    server = lab.popen(["/usr/sbin/sshd", "-D", "-q", "-f", f"{DIRECTORY}/server", "-p", port], node)
    lab.until(lambda: lab.run(["ss", "-Hltn", f"sport = :{port}"]).stdout, f"sshd on {node}")
    return server
