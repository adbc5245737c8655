apiVersion: v2
name: berth-ascend
description: A Kubernetes device plugin for Huawei Ascend NPUs
type: application
version: 0.1.0
appVersion: v0.1.0
