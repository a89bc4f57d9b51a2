---
galaxy_info:
  role_name: enroot_lifecycle
  namespace: enroot_lifecycle
  author: The enroot-lifecycle project
  description: Installs the Slurm prolog, epilog and sweeper of enroot-lifecycle, with no internet access
  license: Apache-2.0
  min_ansible_version: "2.15"
  platforms:
    - name: Debian
      versions: [bookworm]
    - name: EL
      versions: ["9"]
    - name: Ubuntu
      versions: [jammy]
dependencies: []
