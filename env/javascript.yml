# The dashboard's linter and formatter. It has a small environment of its own, which only linting installs.
channels: [conda-forge]
dependencies:
  - biome=2.4
