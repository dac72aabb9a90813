apiVersion: v2
name: ballast
description: Data-parallel training whose result does not depend on the number of GPUs
type: application
version: 0.3.0
appVersion: 0.3.0
kubeVersion: ">=1.25.0-0"
