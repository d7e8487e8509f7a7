version: "2"
run:
  build-tags: [guest, node, fleet, docs, source]
linters:
  default: standard
  enable: [depguard, errorlint, gocritic, gocyclo, misspell, nilerr, nolintlint, revive, unconvert, unparam]
  settings:
    # Imports point one way: examples → kubemount → cleanup → mount → internal. A package name
    # matches as a prefix, unless it ends in $.
    depguard:
      rules:
        library:
          files: ["!$test", "!${config-path}/examples/**", "!${config-path}/internal/testing/**"]
          list-mode: strict
          allow: [$gostd, github.com/teardown/teardown, github.com/moby/sys/mountinfo, go.uber.org/multierr, golang.org/x/sys, k8s.io/mount-utils]
          deny:
            - {pkg: reflect, desc: "the library asks, and does not use reflection"}
            - {pkg: github.com/teardown/teardown/examples, desc: imports point one way}
            - {pkg: github.com/teardown/teardown/internal/testing, desc: it is for tests}
            - {pkg: github.com/teardown/teardown/mount/mounttest, desc: it is for tests}
        kubernetes:
          files: ["!$test", "!${config-path}/mount/kubemount/*", "!${config-path}/internal/testing/bench/*"]
          deny:
            - {pkg: k8s.io, desc: only mount/kubemount may link k8s.io}
            - {pkg: github.com/teardown/teardown/mount/kubemount, desc: it links k8s.io}
        yaml:
          files: ["!${config-path}/examples/nodereset/*"]
          deny:
            - {pkg: go.yaml.in, desc: only nodereset may link a YAML parser}
        below-cleanup:
          files: ["!$test", "!${config-path}/examples/**", "!${config-path}/internal/testing/**", "!${config-path}/mount/kubemount/*"]
          deny:
            - {pkg: github.com/teardown/teardown/cleanup, desc: imports point one way}
        internal:
          files: ["${config-path}/internal/**", "!$test", "!${config-path}/internal/testing/**"]
          deny:
            - {pkg: github.com/teardown/teardown/mount, desc: imports point one way}
            - {pkg: github.com/teardown/teardown/sysctl, desc: imports point one way}
        examples:
          files: ["${config-path}/examples/**", "!$test"]
          list-mode: lax
          allow: [github.com/teardown/teardown/internal/testing/host$] # the throwaway host that demo and shim run on
          deny:
            - {pkg: github.com/teardown/teardown/internal, desc: examples use the public API alone}
    gocyclo:
      min-complexity: 18
    misspell:
      ignore-rules: [exportfs]
    nolintlint:
      allow-unused: true # some apply on other platforms only
      require-explanation: true
  exclusions:
    presets: [std-error-handling]
    rules:
      # These packages get bare errnos from the kernel and compare them as such.
      - path: ^internal/(sys|kernel|survey|diagnose|remove|rootpath|namespace|utab|testing/hosttest)/
        linters: [errorlint]
        text: (comparing with|switch on an error)
formatters:
  enable: [gofmt]
issues:
  max-issues-per-linter: 0
  max-same-issues: 0
