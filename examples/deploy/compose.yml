# Three nodes, PostgreSQL and a load balancer. docs/cluster.md has the steps.
services:
  database:
    image: postgres:17
    environment:
      POSTGRES_USER: rookery
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in .env}
    volumes:
      - database:/var/lib/postgresql/data
    healthcheck:
      test: ["CMD", "pg_isready", "--host=127.0.0.1", "--username=rookery"]
      interval: 2s
    restart: unless-stopped

  rookery:
    build: ../..
    deploy:
      replicas: 3
    environment:
      # Without TLS only because this network does not leave the machine.
      ROOKERY_STORAGE__POSTGRES: postgres://rookery:${POSTGRES_PASSWORD}@database/rookery?sslmode=disable
      ROOKERY_SERVER__PUBLIC_URL: ${PUBLIC_URL:-http://127.0.0.1:8750}
      ROOKERY_SECRET_KEY: ${ROOKERY_SECRET_KEY:?set it in .env}
      ROOKERY_ADMIN_KEY: ${ROOKERY_ADMIN_KEY:?set it in .env}
    volumes:
      - ../../config.toml:/rookery/config.toml:ro
    depends_on:
      database:
        condition: service_healthy
    stop_grace_period: 30s
    restart: unless-stopped

  balancer:
    image: caddy:2
    ports:
      - 127.0.0.1:8750:8750
    configs:
      - source: balancer
        target: /etc/caddy/Caddyfile
    depends_on:
      - rookery
    restart: unless-stopped

configs:
  balancer:
    content: |
      :8750 {
        reverse_proxy {
          dynamic a rookery 8750 {
            refresh 2s
          }
          lb_try_duration 5s
        }
      }

volumes:
  database:
