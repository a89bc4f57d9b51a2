---
- name: Make the directories
  ansible.builtin.file:
    path: "{{ item }}"
    state: directory
    owner: root
    group: root
    mode: "0755"
  loop:
    - "{{ enroot_lifecycle_prefix }}/releases"
    - "{{ enroot_lifecycle_release }}"
    - "{{ enroot_lifecycle_release }}/wheels"

- name: Copy the wheels
  ansible.builtin.copy:
    src: "{{ item }}"
    dest: "{{ enroot_lifecycle_release }}/wheels/"
    owner: root
    group: root
    mode: "0644"
  loop: "{{ enroot_lifecycle_wheel_files }}"
  loop_control:
    label: "{{ item | basename }}"

# pip runs from its own wheel, since Ubuntu's Python comes without it. Users run the package too, hence the umask.
- name: Build the virtual environment
  ansible.builtin.shell:
    chdir: "{{ enroot_lifecycle_release }}"
    creates: complete
    cmd: |
      set -e
      umask 022
      {{ enroot_lifecycle_python.item | quote }} -I -m venv --without-pip .
      set -- wheels/pip-*.whl
      PIP_CONFIG_FILE=/dev/null bin/python -I "$1/pip" --isolated install --no-index --no-cache-dir \
        --find-links wheels enroot-lifecycle
      sync -f .
      touch complete
