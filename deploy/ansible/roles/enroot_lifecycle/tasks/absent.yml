---
- name: Uninstall the hooks
  ansible.builtin.command:
    argv: >-
      {{ [enroot_lifecycle_prefix ~ '/venv/bin/python', '-I', '-m', 'enroot_lifecycle', 'uninstall']
         + (['--purge'] if enroot_lifecycle_purge | bool else [])
         + (['--dry-run'] if ansible_check_mode else []) }}
  check_mode: false
  when: enroot_lifecycle_current.stat.exists
  register: enroot_lifecycle_result
  changed_when: "'nothing to change' not in enroot_lifecycle_result.stdout_lines"

- name: Show what remains
  ansible.builtin.debug:
    var: enroot_lifecycle_result.stdout_lines
  when: enroot_lifecycle_current.stat.exists
