version: "2"
run:
  build-tags: [guest, node, fleet, docs, source]
linters:
  default: standard
  enable: [errorlint, gocritic, gocyclo, misspell, nilerr, nolintlint, revive, unconvert, unparam]
  settings:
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
      - path: ^internal/(sys|kernel|survey|diagnose|remove|rootpath|namespace|testing/hosttest)/
        linters: [errorlint]
        text: (comparing with|switch on an error)
formatters:
  enable: [gofmt]
issues:
  max-issues-per-linter: 0
  max-same-issues: 0
