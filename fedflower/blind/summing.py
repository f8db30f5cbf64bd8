"""A masked sum, after Figure 4 of "Practical Secure Aggregation for Privacy-Preserving Machine Learning" (Bonawitz et
al., 2017), with the checks against an active server. The comments give the paper's names.

The functions are a client's five steps, and the server's last. None keeps anything: the caller stores the secrets, and
sees to it that each step is taken for one request only.
"""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from pydantic import Field, NonNegativeInt

from fedflower.base.errors import ProtocolError
from fedflower.blind import shamir
from fedflower.blind.identity import Card, Member
from fedflower.blind.masks import SignedSeed, agree, apply_masks, pair_seed, public_of
from fedflower.blind.statements import Wire, digest, statement
from fedflower.strategies import Model

FEWEST_SITES = 3
_CHECK = "check"
_NONCE = bytes(12)  # each key encrypts one message


def threshold(clients: int) -> int:
    """Over two thirds, with which the paper allows for the server and a third of the clients to collude."""
    return max(FEWEST_SITES, 2 * clients // 3 + 1)


class Topic(Wire):
    """Which sum of a run this is."""

    round: int
    name: str
    inputs: bytes
    """A digest of what all clients are given. A server that gave all but one a useless model could read that one."""


class Secrets(Wire):
    for_shares: bytes  # c_SK
    for_masks: bytes  # s_SK
    own_mask: bytes  # b

    @classmethod
    def make(cls) -> "Secrets":
        return cls(**{name: os.urandom(shamir.SECRET_BYTES) for name in cls.model_fields})


class Advert(Wire):
    card: Card
    for_shares: bytes  # c_PK
    for_masks: bytes  # s_PK
    weight: NonNegativeInt
    has_images: bool
    signature: bytes = b""

    def signed(self, terms: bytes, topic: Topic, client: int) -> bytes:
        return statement("advert", terms, topic, client, self.model_copy(update={"signature": b""}))


class Adverts(Wire):
    by_client: dict[int, Advert]  # U1


class ByPeer(Wire):
    """Encrypted shares, signatures or plain shares."""

    by_peer: dict[int, bytes]


class Survivors(Wire):
    clients: tuple[int, ...]  # U3
    signatures: dict[int, bytes] = Field(default_factory=dict)


class _Shares(Wire):
    for_masks: bytes
    own_mask: bytes


def advertise(member: Member, topic: Topic, secrets: Secrets, weight: int, has_images: bool) -> Advert:
    """Round 0, AdvertiseKeys."""
    advert = Advert(
        card=member.identity.card,
        for_shares=public_of(secrets.for_shares),
        for_masks=public_of(secrets.for_masks),
        weight=weight,
        has_images=has_images,
    )
    signature = member.identity.sign(advert.signed(member.terms, topic, member.client))
    return advert.model_copy(update={"signature": signature})


@dataclass(frozen=True)
class Party:
    """A client in a sum whose adverts it has got. `least` is the fewest sites with images that it hides among."""

    member: Member
    topic: Topic
    secrets: Secrets
    adverts: Mapping[int, Advert]
    least: int = FEWEST_SITES

    def share_keys(self) -> ByPeer:
        """Round 1, ShareKeys. Its own shares go along, encrypted like the others."""
        member, adverts, own = self.member, self.adverts, self.adverts.get(self.member.client)
        if not own or (own.card, own.for_masks) != (member.identity.card, public_of(self.secrets.for_masks)):
            raise ProtocolError("its own keys are not among those of the sum")
        for client, advert in adverts.items():
            member.roster.admit(advert.card)
            advert.card.verify(advert.signature, advert.signed(member.terms, self.topic, client))
        keys = {key for advert in adverts.values() for key in (advert.card.device, advert.for_shares, advert.for_masks)}
        if len(keys) != 3 * len(adverts):
            raise ProtocolError("a device or a key occurs twice in the sum")
        self._check_enough(adverts)
        needed = threshold(len(adverts))
        for_masks, own_mask = (
            shamir.split(s, needed, adverts) for s in (self.secrets.for_masks, self.secrets.own_mask)
        )
        plain = {peer: _Shares(for_masks=for_masks[peer], own_mask=own_mask[peer]).to_array() for peer in adverts}
        view = self._view
        return ByPeer(
            by_peer={p: self._cipher(member.client, p).encrypt(_NONCE, plain[p].tobytes(), view) for p in adverts}
        )

    def share_of_the_weight(self) -> float:
        """It follows from what the peers have signed, so the server cannot weigh all but one down."""
        whole = sum(advert.weight for advert in self.adverts.values())
        return self.adverts[self.member.client].weight / (whole or 1)

    def masked(self, words: Model, received: ByPeer) -> Model:
        """Round 2, MaskedInputCollection. `received` has the encrypted shares from U2, and `words` is overwritten."""
        self.shares_in(received)
        client, secrets = self.member.client, self.secrets
        peers = (peer for peer in received.by_peer if peer != client)
        seeds = [pair_seed(secrets.for_masks, client, self.adverts[peer].for_masks, peer) for peer in peers]
        apply_masks(words := words | {_CHECK: np.zeros(2, np.uint64)}, [(secrets.own_mask, True), *seeds])
        return words

    def confirm(self, received: ByPeer, survivors: Survivors) -> bytes:
        """Round 3, ConsistencyCheck."""
        if self.member.client not in survivors.clients or not set(survivors.clients) <= received.by_peer.keys():
            raise ProtocolError("the survivors are not those with whom it has masked")
        self._check_enough(set(survivors.clients))
        return self.member.identity.sign(self._agreement(survivors))

    def reveal(self, received: ByPeer, survivors: Survivors) -> ByPeer:
        """Round 4, Unmasking. For each peer it gives a share of one of the two secrets."""
        signers = survivors.signatures
        if not signers.keys() <= set(survivors.clients) or len(signers) < threshold(len(self.adverts)):
            raise ProtocolError("too few peers have confirmed who is in the sum")
        agreement = self._agreement(survivors)
        for peer, signature in signers.items():
            self.adverts[peer].card.verify(signature, agreement)
        shares = self.shares_in(received).items()
        return ByPeer(by_peer={p: each.own_mask if p in survivors.clients else each.for_masks for p, each in shares})

    def shares_in(self, received: ByPeer) -> dict[int, _Shares]:
        if self.member.client not in received.by_peer or not received.by_peer.keys() <= self.adverts.keys():
            raise ProtocolError("the shares are not from the peers of this sum")
        self._check_enough(received.by_peer)
        client, view, items = self.member.client, self._view, received.by_peer.items()
        try:
            plain = {peer: self._cipher(peer, client).decrypt(_NONCE, sealed, view) for peer, sealed in items}
        except InvalidTag:
            raise ProtocolError("a share was changed, or is for another device, sum or settings") from None
        return {peer: _Shares.from_array(np.frombuffer(each, np.uint8)) for peer, each in plain.items()}

    @property
    def _view(self) -> bytes:
        """Peers who were shown other adverts, and so have another threshold, cannot read each other's shares."""
        return digest("view", self.member.terms, self.topic, sorted(self.adverts.items()))

    def _agreement(self, survivors: Survivors) -> bytes:
        return statement("survivors", self._view, sorted(set(survivors.clients)))

    def _cipher(self, sender: int, receiver: int) -> AESGCM:
        peer = self.adverts[receiver if sender == self.member.client else sender]
        return AESGCM(agree(self.secrets.for_shares, peer.for_shares, "shares", sender, receiver))

    def _check_enough(self, clients: Collection[int]) -> None:
        if lack := shortfall(self.adverts, clients, self.least):
            raise ProtocolError(f"it hides among too few: {lack}")


def shortfall(adverts: Mapping[int, Advert], clients: Collection[int], least: int = FEWEST_SITES) -> str:
    """Why a sum cannot go on with these clients. It is empty where it can."""
    if (with_images := sum(adverts[client].has_images for client in clients)) < least:
        return f"a masked sum needs {least} sites with images, and has {with_images}"
    if len(clients) < (needed := threshold(len(adverts))):
        return f"a masked sum that {len(adverts)} sites began needs {needed} of them, and has {len(clients)}"
    return ""


def unmasked(
    total: Model, adverts: Mapping[int, Advert], survivors: Collection[int], revealed: Mapping[int, ByPeer]
) -> Model:
    """The server's part of round 4. `total` is the sum of the survivors' masked words, and is overwritten."""
    helpers = dict(list(revealed.items())[: threshold(len(adverts))])
    if len({frozenset(each.by_peer) for each in helpers.values()}) != 1:
        raise ProtocolError("the devices have revealed shares of different peers")
    seeds: list[SignedSeed] = []
    for client in next(iter(helpers.values())).by_peer:
        secret = shamir.join({helper: each.by_peer[client] for helper, each in helpers.items()})
        # A dropout's masks, with the signs that it would have given them, cancel those of the survivors.
        pairs = (pair_seed(secret, client, adverts[peer].for_masks, peer) for peer in survivors)
        seeds += [(secret, False)] if client in survivors else pairs
    apply_masks(total, seeds)
    if _CHECK not in total or total.pop(_CHECK).any():
        raise ProtocolError("the masks do not cancel, so a device has sent something wrong")
    return total
