apiVersion: v2
name: mfu-agent
description: The mfu-agent aggregator, with its scraping, alerts and dashboard
type: application
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.25.0-0"
keywords: [mfu, gpu, training, prometheus]
