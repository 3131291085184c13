# What staging and production share. Relative paths start in this folder.
vars:
  environment:    # each fleet must set it
  users: 50       # a default

images:
  assistant:
    debian: {packages: [busybox], copy: {./assistant: /srv/www}}
    command: [busybox, httpd, -f, -p, "8080", -h, /srv/www]

services:
  billing:
    url: https://billing.${var.environment}.example.com/api
    bearer: {file: "../${var.environment}/secrets/billing"}

tenants:
  shop:
    key: {file: "../${var.environment}/secrets/key"}
    approvers:
      finance:
        members:
          lead: {public_key: ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA}
    agents:
      assistant:
        image: assistant
        per_user: {max: "${var.users}"}
        egress: ["docs.example.com:443"]
        services: [billing]
        risk: support

deploys:
  before: [./deploys/tune.py]
  after: [firewall]
checks: [./checks/test_tuning.py]
