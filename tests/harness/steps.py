"""Steps on a registry's image, through the wrapper as Pyxis calls it."""

import subprocess

from harness.site import run
from lab.users import ANA


class Steps:
    def __init__(self, site, service):
        self.site, self.service, self.count, self.jobs = site, service, 0, {}

    def new_job(self, user=ANA):
        self.end_job(user)
        self.count += 1
        self.jobs[user] = 100 + self.count
        self.site.call("prolog", self.jobs[user], user)
        run("install", "-d", "-o", user.uid, self.site.root / f"pyxis/{user.uid}")

    def end_job(self, user=ANA):
        if user in self.jobs:
            self.site.call("epilog", self.jobs.pop(user), user)

    def begin(self, image, user=ANA, name=None, **variables):
        """Returns the process of `create`, with the path of its `container`."""
        if user not in self.jobs:
            self.new_job(user)
        job, self.count = self.jobs[user], self.count + 1
        file = self.site.root / f"pyxis/{user.uid}/{job}.{self.count}.squashfs"
        name, variables = f"pyxis_{name or file.stem}", {"ENROOT_ALLOW_HTTP": "y", **variables}
        self.service.wrapper(job, "import", "--output", file, image, user=user, **variables)
        process = self.site.spawn(
            *(self.service.wrapper_path, "create", "--name", name, file),
            user=user,
            env=self.service.environment(job) | variables,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        process.container = self.site.data(user) / name
        return process

    def finish(self, process):
        said = process.communicate()[0]
        assert process.returncode == 0, said
        return process.container

    def start(self, *arguments, **more):
        """Returns the container."""
        container = self.finish(self.begin(*arguments, **more))
        self.settle()
        return container

    def refusal(self, *arguments, **more):
        said = (process := self.begin(*arguments, **more)).communicate()[0]
        self.settle()
        assert (process.returncode, process.container.exists()) == (1, False) and "Traceback" not in said, (
            said
        )
        return said

    def settle(self):
        if self.service.process:
            self.service.settle()

    def way(self, user=ANA):
        return self.site.events("made", user)[-1]["strategy"]

    def log(self, action, user=ANA):
        """It ends the job, whose own notes then reach the log."""
        self.end_job(user)
        return self.site.reasons(action, user)


def entries(site):
    return sorted(path.name for path in site.store_path().glob("v2/images/*"))
