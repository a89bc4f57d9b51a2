"""Linux 6.1 has idmapped mounts of ext4, but neither of squashfs nor of tmpfs."""

from lab.users import ANA, BEN
from vm.site_files import IMAGE


def test_a_trusted_image_falls_back_on_the_store(guest):
    guest.configure(precreate={"trusted_image_dirs": ["/images"]})
    with guest.job_on(IMAGE) as job:
        assert job.out(f"stat -c %U {job.container()}/bin/busybox") == ANA.name
        [made] = job.made()
        assert made["strategy"] == "store"
        assert "not mounted as a trusted image" in made["reason"] and "idmapped" in made["reason"]
        assert guest.out("losetup") == ""


def test_a_store_in_ram_gives_each_user_an_entry(guest):
    guest.run("mkdir -p /ram; mount -t tmpfs -o mode=755 ram /ram")
    guest.install(paths={"store": "/ram/store"})
    with guest.job_on(IMAGE) as anas, guest.job_on(IMAGE, user=BEN) as bens:
        for job in (anas, bens):
            script = f"cd {job.container()}; echo more >>etc/group; mv etc moved; stat -c %U bin/busybox"
            assert job.out(script) == job.user.name
            assert "for this user alone" in job.made()[0]["reason"]
        # Beneath its cover.
        store = guest.out("stat -c /run/enroot-lifecycle/stores/%d.%i /ram/store")
        assert len(guest.out(f"ls {store}/v2/images").split()) == 2
    assert guest.out(f"ls {store}/v2/images") == ""
    guest.install()
    guest.run("umount /ram/store/v2 /ram; enroot-lifecycle sweep")
