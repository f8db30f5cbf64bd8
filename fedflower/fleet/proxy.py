"""The nginx config that lets devices through to the SuperLink, and nobody else."""

from fedflower.fleet import layout
from fedflower.fleet.keys import UPSTREAM_NAME
from fedflower.fleet.spec import FleetSpec

# The SuperLink reads a whole body before it checks the sender's key, so no limit is larger than it must be.
# Arrays of any size travel in pieces of 5 MiB; the upload limit binds only a single record that is not an array.
_SMALL_BODY, _UPLOAD_BODY = "1m", "256m"

# What a SuperNode with a key calls (flwr/supernode/fleet_http_connection.py), and the largest body of each.
# register-node and unregister-node are left out: only SuperNodes without a key use them.
DEVICE_ROUTES = {
    "/v1/fleet/activate-node": _SMALL_BODY,
    "/v1/fleet/deactivate-node": _SMALL_BODY,
    "/v1/fleet/send-node-heartbeat": _SMALL_BODY,
    "/v1/fleet/get-run": _SMALL_BODY,
    "/v1/fleet/get-fab": _SMALL_BODY,
    "/v1/fleet/pull-messages": _SMALL_BODY,
    "/v1/fleet/pull-object": _SMALL_BODY,
    "/v1/fleet/confirm-message-received": _SMALL_BODY,
    "/v1/fleet/push-messages": _UPLOAD_BODY,
    "/v1/fleet/push-object": _UPLOAD_BODY,
}

_CONFIG = """\
# Belongs in nginx's http block, for instance as /etc/nginx/conf.d/fedflower.conf.
# The SuperLink's other routes start runs, and so run code on the server. They stay off the network.
# Each location below matches one path and forwards that fixed path, whatever spelling the client used.

upstream fedflower_superlink {{
    server {superlink_address};
    keepalive 32;
    keepalive_timeout 3s;  # the SuperLink drops idle connections after 5 s
}}

server {{
    listen {listen_address} ssl;
    server_name "{host}";
    server_tokens off;
    access_log off;  # every device polls every 3 s

    ssl_certificate "{certificate}";
    ssl_certificate_key "{key}";
    ssl_protocols TLSv1.2 TLSv1.3;

    proxy_ssl_verify on;
    proxy_ssl_trusted_certificate "{authority}";
    proxy_ssl_name {upstream_name};
    proxy_ssl_protocols TLSv1.2 TLSv1.3;
    proxy_http_version 1.1;
    proxy_set_header Connection "";
    proxy_set_header Host {superlink_address};
    proxy_set_header X-Forwarded-For $remote_addr;

    # Models stream through, and never touch the proxy's disk.
    proxy_request_buffering off;
    proxy_buffering off;

    # A SuperLink whose database stays locked for 5 s says 500, and the device would drop its work. On 503 it retries.
    proxy_intercept_errors on;
    error_page 500 = @busy;
    location @busy {{
        return 503;
    }}
{locations}
    location / {{
        default_type application/json;
        return 404 '{{"detail": "This address serves devices only. Operators connect on the server itself."}}';
    }}
}}
"""

_LOCATION = """
    location = {route} {{
        limit_except POST {{ deny all; }}
        client_max_body_size {body_limit};
        proxy_pass https://fedflower_superlink{route};
    }}
"""


def render_proxy_config(fleet: FleetSpec) -> str:
    files = fleet.install_dir / layout.SERVER
    return _CONFIG.format(
        superlink_address=fleet.superlink_address,
        listen_address=fleet.listen_address,
        host=fleet.host,
        certificate=files / layout.SERVER_CERTIFICATE,
        key=files / layout.SERVER_KEY,
        authority=files / layout.CA_CERTIFICATE,
        upstream_name=UPSTREAM_NAME,
        locations="".join(_LOCATION.format(route=route, body_limit=limit) for route, limit in DEVICE_ROUTES.items()),
    )
