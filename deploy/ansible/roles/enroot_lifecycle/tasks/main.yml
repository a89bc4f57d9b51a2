---
- name: Check the variables
  ansible.builtin.assert:
    that: >-
      enroot_lifecycle_state == 'absent' or (enroot_lifecycle_state == 'present'
      and enroot_lifecycle_cluster_file is file and enroot_lifecycle_wheels is directory)
    fail_msg: >-
      Set enroot_lifecycle_cluster_file to a cluster file and enroot_lifecycle_wheels to the directory that
      fetch-wheels filled, both on the control machine; or set enroot_lifecycle_state to absent.
    quiet: true

- name: Look at the release in use
  ansible.builtin.stat:
    path: "{{ enroot_lifecycle_prefix }}/venv"
  register: enroot_lifecycle_current

- name: Bring the node to its state
  ansible.builtin.include_tasks: "{{ enroot_lifecycle_state }}.yml"
