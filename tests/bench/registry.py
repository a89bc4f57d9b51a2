"""One import for many users: the site's cache, and a team's."""

from bench.steps import IMPORTER, job, one_node
from bench.tools import medians, result, timed
from harness.product import network_directory, serve
from harness.registry import Registry
from lab.cluster import Lab
from lab.users import BEN, USERS


def from_the_sites_cache(product, tree):
    with one_node(product, "") as lab:
        registry = Registry(lab)
        step = f"--container-image={(image := registry.push(tree, 'large:1'))}", "true"
        _, stock_later = (job(lab, *step) for _ in range(2))
        serve(lab, product, images={"shared": f"{lab.shared}/site"}, pyxis={"importer": True})
        lab.configure(plugstack=IMPORTER)
        lab.run(["enroot-lifecycle", "pull", "--shared", image], timeout=1800)
        downloads = len(registry.requests("/blobs/"))

        def first_job():
            lab.run(["sh", "-c", "rm -rf /var/cache/enroot/*"], "n1")
            seconds = timed(lambda: lab.run(["srun", *step], user=BEN, timeout=900))
            lab.wait_idle()
            return seconds

        ours = medians(5, first_job)
        assert len(registry.requests("/blobs/")) == downloads, "a layer was downloaded"
        result("A second user's first job, from the site's cache", *ours, "stock Pyxis", stock_later, 1 / 50)


def from_a_teams_cache(product, tree):
    with Lab(nodes=2, plugstack=IMPORTER) as lab:
        image = (registry := Registry(lab)).push(tree, "large:1")
        rules = {"cache": f"{network_directory(lab)}/team-$(id -g)"}
        serve(lab, product, images=rules, store={"budget": "90%"}, pyxis={"importer": True})
        team = [user._replace(gid=BEN.gid) for user in USERS]
        lab.run(["usermod", "--gid", BEN.gid, USERS[-1].name])
        script = f"srun --container-image={image} true"
        jobs = [lab.sbatch(script, "-w", lab.nodes[n % 2], user=team[n % 3]) for n in range(30)]
        assert [lab.wait(each, timeout=1800) for each in jobs] == ["COMPLETED"] * 30
        lines = [line for node in lab.nodes for line in lab.syslog(node) if "fetched an image" in line]
        assert len(lines) == 30, "a job went past the cache"
        downloads = [line for line in registry.requests("/blobs/") if line.startswith("GET")]
        work = "Downloads for 30 jobs of 3 users on 2 nodes, with a team's cache"
        result(work, len(downloads), "the image's blobs", len(set(downloads)), 1, "")
