# Staging builds the images, and proves them. The addresses are examples.
version: 1
name: shop-staging
include: [../common]
vars: {environment: staging}

hosts:
  stage-1:
    address: stage-1.example.com
    capacity: {vcpus: 8, memory: 32GiB, disk: 400GiB}
