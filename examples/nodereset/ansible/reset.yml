# Resets the hosts marked `reset: true`. Workers go first, while a guard can still
# reach the API server.
- name: Reset the workers, all at once
  hosts: workers:!controllers
  gather_facts: false
  vars: &report
    nodereset_report: "{{ run.stdout | from_json if run.stdout | default('') is match('{') else {} }}"
  tasks: &reset
    - name: Leave unmarked hosts alone
      ansible.builtin.meta: end_host
      when: not (reset | default(false) | bool)

    - name: Run nodereset
      # The command module would expand $VAR and ~ in the arguments, whatever their quotes.
      ansible.builtin.shell:
        cmd: >-
          exec "{{ nodereset_path | default('/usr/local/bin/nodereset') | regex_replace('^~/', '$HOME/') }}"
          --json {{ '--dry-run' if ansible_check_mode else '--yes' }} {{ nodereset_args | map('quote') | join(' ') }}
      register: run
      check_mode: false
      ignore_unreachable: true
      failed_when: false
      changed_when: nodereset_report.changed | default(false) or nodereset_report.result | default('') == 'planned'

    - name: Show the plan
      ansible.builtin.debug:
        var: run.stderr_lines
      when: ansible_check_mode and run is not unreachable

    - name: Show the warnings
      ansible.builtin.debug:
        var: nodereset_report.warnings
      when: nodereset_report.warnings | default([]) | length > 0

    - name: Warn of an unreachable host
      ansible.builtin.debug:
        msg: "WARNING: {{ inventory_hostname }} is unreachable and was not reset"
      when: run is unreachable

    - name: Fail where something remains
      ansible.builtin.fail:
        msg: "{{ nodereset_report.summary if nodereset_report else run.stderr | default('') or run.msg }}"
      when: run is not unreachable and run.rc | default(1) != 0

- name: Reset the controllers, one by one
  hosts: controllers
  gather_facts: false
  serial: 1
  vars: *report
  pre_tasks:
    # Ansible stops by itself only if every host of a play failed, the unmarked and unreachable ones too.
    - name: Stop if every worker failed
      vars:
        runs: >-
          {{ groups.workers | default([]) | difference(groups.controllers) | map('extract', hostvars)
             | selectattr('run', 'defined') | map(attribute='run') | reject('unreachable') | list }}
      ansible.builtin.fail:
        msg: No worker was reset, so no controller is.
      when:
        - reset | default(false) | bool
        - runs | length > 0
        - 0 not in runs | map(attribute='rc', default=1)
  tasks: *reset
