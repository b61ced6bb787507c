apiVersion: v2
name: spend-gateway
description: An OpenAI-compatible reverse proxy that stops AI agents from burning money
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
