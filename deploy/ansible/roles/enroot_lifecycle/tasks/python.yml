---
- name: Ask each interpreter for its version
  ansible.builtin.command:
    argv: ["{{ item }}", -I, -c, "import sys; assert sys.version_info >= (3, 10); print(sys.version_info[:2])"]
  loop: "{{ enroot_lifecycle_pythons }}"
  check_mode: false
  register: enroot_lifecycle_answers
  changed_when: false
  failed_when: false

- name: Take the first that is new enough
  ansible.builtin.set_fact:
    enroot_lifecycle_python: "{{ enroot_lifecycle_answers.results | selectattr('rc', 'eq', 0) | first | default({}) }}"
