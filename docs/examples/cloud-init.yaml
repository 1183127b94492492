#cloud-config
# Guards the account `agent` on an image with Node 20 or later, git and curl. Replace https://example.com/guard
# with the place where you host a release. It holds no secret: guard reads the gateway's token from ~/.openclaw.
users:
  - default
  - name: agent
write_files:
  - path: /etc/guard/config.json
    content: |
      {
        "adapter": [{ "type": "openclaw" }, { "type": "hooks" }],
        "rules": [
          { "type": "stuck-tool", "timeoutMin": 10, "action": "abort" },
          { "type": "loop", "threshold": 5, "action": "abort" },
          { "type": "forbidden", "action": "abort" },
          { "type": "cost-limit", "maxUsd": 50, "per": "day", "action": "stop" }
        ],
        "service": "openclaw-gateway"
      }
  - path: /etc/systemd/user/guard.service
    content: |
      [Unit]
      Description=guard watchdog
      ConditionUser=agent
      StartLimitIntervalSec=0

      [Service]
      ExecStart=/usr/bin/env node %h/.guard/bin/guard.js watch /etc/guard/config.json
      Restart=always
      RestartSec=2

      [Install]
      WantedBy=default.target
runcmd:
  - set -e
  - curl -fsSL -o /etc/guard/install.sh https://example.com/guard/install.sh
  - runuser -l agent -c 'sh /etc/guard/install.sh'
  - systemctl --global enable guard.service
  - loginctl enable-linger agent
