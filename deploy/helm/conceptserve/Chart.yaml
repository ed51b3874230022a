apiVersion: v2
name: conceptserve
description: An image classifier that explains each prediction in named concepts
version: 0.3.0
appVersion: 0.3.0
kubeVersion: ">=1.25.0-0"
