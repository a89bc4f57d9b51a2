---
- name: Roll out enroot-lifecycle
  hosts: "{{ enroot_lifecycle_hosts | default('slurm_nodes') }}"
  become: true
  gather_facts: false
  # One node goes first, so that a wrong cluster file stops there.
  serial: [1, 25%]
  roles:
    - enroot_lifecycle
