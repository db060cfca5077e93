"""Enforces Harbor's network policy on the Runs of a trial, and tells which denials Docker would not have had.

Under the policy `public`, a service has the rules of its profile and its own options. Under the other
policies, it has exactly the policy's hosts.
"""

import ipaddress
from collections.abc import Iterable, Sequence

from harbor.constants import MAIN_SERVICE_NAME
from harbor.models.task.config import NetworkMode, NetworkPolicy

from sandboxd import AsyncClient, AsyncRun, errors, v1
from sandboxd._compose import Service
from sandboxd.harbor._project import TRUST_ADVICE

# An allowlist causes these denials in Docker too.
POLICY_REASONS = (v1.DENIAL_REASON_NOT_ALLOWED, v1.DENIAL_REASON_NAME_MISMATCH)
PUBLIC_IPV6 = ipaddress.IPv6Network("2000::/3")


class ServiceEgress:
    """The egress of one service. Creating it changes `service`, so that its Run starts under `policy`."""

    def __init__(self, service: Service, policy: NetworkPolicy) -> None:
        options = service.options
        self._profile = options.get("profile")
        self._public_rules, self._public_ports = options.get("allow", ()), options.get("host_ports", ())
        # As in Harbor's Docker environment, a sidecar that chooses its own networks is not restricted.
        is_exempt = service.declares_networks and service.name != MAIN_SERVICE_NAME
        self._follows_policy = not (is_exempt or service.is_offline)
        self._policy = policy if self._follows_policy else NetworkPolicy()
        if service.is_offline:
            self._policy = NetworkPolicy(network_mode=NetworkMode.NO_NETWORK)
        elif not self._is_public:
            service.options |= {"allow": _to_rules(policy), "host_ports": ()}
            service.has_exact_egress = True
        self._denial_counts: dict[tuple[str, int, int], int] = {}

    async def check(self, client: AsyncClient, policies: Sequence[NetworkPolicy]) -> None:
        """Raises now if the profile would refuse a later phase's rules, and not after the agent has run."""
        for policy in policies if self._follows_policy else ():
            is_public = policy.network_mode is NetworkMode.PUBLIC
            rules, ports = (self._public_rules, self._public_ports) if is_public else (_to_rules(policy), ())
            try:
                await client.dry_run(profile=self._profile, allow=rules, host_ports=ports)
            except errors.Error as error:
                if error.field.startswith("egress"):
                    raise

    async def switch(self, run: AsyncRun, policy: NetworkPolicy) -> None:
        """Replaces the Run's rules in one step. Connections that both policies allow stay open."""
        if not self._follows_policy:
            return
        if policy.network_mode is NetworkMode.PUBLIC:
            granted = (await run.get_profile()).defaults.egress
            await run.set_egress(
                *granted.allow, *self._public_rules, host_ports=[*granted.host_ports, *self._public_ports]
            )
        else:
            await run.set_egress(*_to_rules(policy))
        self._policy = policy

    def unexpected(self, denials: Iterable[v1.Denial]) -> list[v1.Denial]:
        """Returns the denials that the current policy does not call for."""
        if self._policy.network_mode is NetworkMode.NO_NETWORK:
            return []
        return [denial for denial in denials if self._is_public or denial.reason not in POLICY_REASONS]

    def newly_unexpected(self, usage: v1.RunUsage) -> list[v1.Denial]:
        """Does the same for the denials since the last call. `usage` also has those of earlier phases."""
        earlier, self._denial_counts = self._denial_counts, {_key(each): each.count for each in usage.denials}
        return self.unexpected(each for each in usage.denials if each.count != earlier.get(_key(each)))

    @property
    def _is_public(self) -> bool:
        return self._policy.network_mode is NetworkMode.PUBLIC


def refuse_private_addresses(policies: Iterable[NetworkPolicy], allowed: Sequence[str]) -> None:
    """Refuses an allowlist with a private address, unless the user's own rules in `allowed` have it too."""
    for policy in policies:
        for host, rule in zip(policy.allowed_hosts, _to_rules(policy), strict=True):
            if _is_private(host) and rule not in allowed:
                raise ValueError(
                    f"`allowed_hosts` has {host}, which is not a public address. To grant it, pass "
                    f"--ek 'allow={rule}'. {TRUST_ADVICE}"
                )


def _is_private(host: str) -> bool:
    try:
        network = ipaddress.ip_network(host, strict=False)
    except ValueError:
        # The daemon checks the addresses that a name resolves to.
        return False
    # Some IPv6 addresses outside the public range stand for IPv4 addresses, which may be private.
    return not network.is_global or (network.version == 6 and not network.overlaps(PUBLIC_IPV6))


def _to_rules(policy: NetworkPolicy) -> list[str]:
    """Harbor's allowlist has no ports, and opens all of a host's. An IPv6 address needs brackets for that."""
    return [f"[{host}]:*" if ":" in host else f"{host}:*" for host in policy.allowed_hosts]


def _key(denial: v1.Denial) -> tuple[str, int, int]:
    return denial.host, denial.port, denial.reason
