"""The protocol's steps by themselves, with a server that lies."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from hypothesis import given
from hypothesis import strategies as st
from sympy import isprime

from fedflower.base.errors import ProtocolError
from fedflower.blind import fixed_point, shamir
from fedflower.blind.identity import Identity, Member, PeerRoster, point_of
from fedflower.blind.journal import Journal
from fedflower.blind.keyring import SimulatedFleet
from fedflower.blind.masks import apply_masks
from fedflower.blind.sealing import CIPHERTEXT, ENVELOPE, Envelope, seal, unseal
from fedflower.blind.summing import ByPeer, Party, Secrets, Survivors, Topic, advertise, threshold, unmasked

TOPIC, CLIENTS = Topic(round=1, name="sum", inputs=b"model"), range(7)


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    return SimulatedFleet.kept_in(tmp_path_factory.mktemp("keys") / "keys.json", len(CLIENTS))


@pytest.fixture(scope="module")
def members(fleet):
    return [Member(client, identity, fleet.roster, b"terms") for client, identity in enumerate(fleet.identities)]


def parties_of(members, without_images=()):
    secrets = [Secrets.make() for _ in members]
    adverts = {
        m.client: advertise(m, TOPIC, s, 1, m.client not in without_images)
        for m, s in zip(members, secrets, strict=True)
    }
    return [Party(member, TOPIC, own, adverts) for member, own in zip(members, secrets, strict=True)]


def routed(parties, senders):
    sent = {client: parties[client].share_keys() for client in senders}
    return {client: ByPeer(by_peer={peer: sent[peer].by_peer[client] for peer in senders}) for client in senders}


def signed(parties, received, clients, signers):
    listed = Survivors(clients=tuple(clients))
    return listed.model_copy(update={"signatures": {c: parties[c].confirm(received[c], listed) for c in signers}})


@given(st.permutations(CLIENTS), st.lists(st.integers(0, 4), max_size=2))
def test_the_sum_is_that_of_those_who_masked_whoever_drops_out_when(members, order, steps):
    parties, rng = parties_of(members), np.random.default_rng(0)
    left = [[c for c in CLIENTS if c not in {order[i] for i, s in enumerate(steps) if s <= step}] for step in range(4)]
    sharing, masking, confirming, revealing = left
    received = routed(parties, sharing)
    words = {
        c: {
            "a": rng.integers(2**32, size=70_001, dtype=np.uint32),
            "b": rng.integers(2**64, size=(2, 3), dtype=np.uint64),
        }
        for c in masking
    }
    masked = [parties[c].masked({k: a.copy() for k, a in words[c].items()}, received[c]) for c in masking]
    assert all((each["a"] != words[c]["a"]).mean() > 0.99 for c, each in zip(masking, masked, strict=True))
    survivors = signed(parties, received, masking, confirming)
    total = {name: np.sum([each[name] for each in masked], axis=0, dtype=masked[0][name].dtype) for name in masked[0]}
    found = unmasked(
        total, parties[0].adverts, masking, {c: parties[c].reveal(received[c], survivors) for c in revealing}
    )
    for name, array in found.items():
        np.testing.assert_array_equal(array, np.sum([each[name] for each in words.values()], axis=0, dtype=array.dtype))


def test_a_mask_is_one_stream_of_aes_under_the_whole_key():
    key, words = bytes(range(32)), {"b": np.zeros(5, np.uint64), "a": np.zeros(100_003, np.uint32)}
    apply_masks(words, [(key, True)])
    stream = Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor().update(bytes(400_052))
    assert words["a"].tobytes() + words["b"].tobytes() == stream


def test_any_threshold_of_shares_gives_the_secret_and_fewer_do_not():
    shares = shamir.split(secret := b"\xff" * 32, 3, [0, 4, 7, 499])
    assert isprime(shamir._PRIME) and [threshold(n) for n in (3, 4, 5, 6, 12, 100)] == [3, 3, 4, 5, 9, 67]
    for size in (2, 3, 4):
        for clients in itertools.combinations(shares, size):
            assert (shamir.join({client: shares[client] for client in clients}) == secret) == (size >= 3)


@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_values_add_up_without_wrapping_and_larger_ones_are_refused(sign):
    edge, shares = np.full(1, sign * 511.99, np.float32), np.random.default_rng(0).dirichlet(np.ones(500))
    narrow = np.sum([fixed_point.narrow(edge, share) for share in shares], axis=0, dtype=np.uint32)
    wide = np.sum([fixed_point.wide(np.full(1, sign * 1.7e7), 500)] * 500, axis=0, dtype=np.uint64)
    found = fixed_point.decoded({"narrow": narrow, "wide": wide})
    assert (found["narrow"][0], found["wide"][0]) == pytest.approx((sign * 511.99, sign * 8.5e9), rel=1e-6)
    for value in (sign * 512.0, np.nan, sign * np.inf):
        with pytest.raises(FloatingPointError, match="outside the range"):
            fixed_point.narrow(np.array([0, value]), 1e-9)
        with pytest.raises(FloatingPointError, match="outside the range"):
            fixed_point.wide(np.array([0, value * 4e4]), 500)


def test_adverts_that_the_server_has_made_or_changed_are_refused(members):
    parties, key = parties_of(members), ec.generate_private_key(ec.SECP384R1())
    own, stranger = parties[0], Identity.make(key)
    posing = stranger.model_copy(
        update={"card": stranger.card.model_copy(update={"device": members[1].identity.card.device})}
    )
    forged = {
        "not on the fleet's roster": advertise(replace(members[1], identity=stranger), TOPIC, Secrets.make(), 1, True),
        "not on the fleet's": advertise(replace(members[1], identity=posing), TOPIC, Secrets.make(), 1, True),
        "does not hold": own.adverts[1].model_copy(update={"weight": 0}),
        "signature does not": advertise(
            members[1], TOPIC.model_copy(update={"inputs": b"other"}), Secrets.make(), 1, True
        ),
        "signature": advertise(replace(members[1], terms=b"other"), TOPIC, Secrets.make(), 1, True),
        "occurs twice": advertise(replace(members[2], client=1), TOPIC, Secrets.make(), 1, True),
    }
    for cause, advert in forged.items():
        with pytest.raises(ProtocolError, match=cause):
            replace(own, adverts=own.adverts | {1: advert}).share_keys()


def test_no_peer_can_take_the_number_at_which_a_share_is_the_secret(members):
    own = parties_of(members[:6])[0]
    for number in (-1, shamir._PRIME - 1):
        advert = advertise(replace(members[6], client=number), TOPIC, Secrets.make(), 1, True)
        with pytest.raises(ProtocolError, match="a number that no client can have"):
            replace(own, adverts=own.adverts | {number: advert}).share_keys()


def test_a_forged_roster_is_refused(fleet):
    fleet.roster.check(fleet.authority)
    key = ec.generate_private_key(ec.SECP384R1())
    devices = fleet.roster.devices | {"spy": point_of(key.public_key())}
    for roster in (fleet.roster.model_copy(update={"devices": devices}), PeerRoster.signed(devices, key)):
        with pytest.raises(ProtocolError, match="not signed by this fleet's authority"):
            roster.check(fleet.authority)


def test_it_hides_among_no_fewer_than_three_with_images_or_than_its_policy_says(members):
    for party in (
        parties_of(members[:2])[0],
        parties_of(members[:4], (2, 3))[0],
        replace(parties_of(members)[0], least=8),
    ):
        with pytest.raises(ProtocolError, match="hides among too few"):
            party.share_keys()


def test_shares_that_are_changed_misaddressed_or_from_another_sum_are_refused(members):
    parties = parties_of(members)
    received, other = routed(parties, CLIENTS), routed(parties_of(members), CLIENTS)
    good = received[0].by_peer[1]
    another_view = replace(parties[1], adverts={c: parties[1].adverts[c] for c in range(3)}).share_keys().by_peer[0]
    for share in (
        good[:-1] + bytes([good[-1] ^ 1]),
        received[2].by_peer[1],
        received[1].by_peer[0],
        other[0].by_peer[1],
        another_view,
    ):
        with pytest.raises(ProtocolError, match="a share was changed"):
            parties[0].masked({}, ByPeer(by_peer=received[0].by_peer | {1: share}))
    with pytest.raises(ProtocolError, match="needs 5 of them, and has 4"):
        parties[0].masked({}, ByPeer(by_peer={peer: received[0].by_peer[peer] for peer in range(4)}))


def test_a_server_that_tells_two_stories_of_who_dropped_out_gets_no_share(members):
    parties = parties_of(members)
    received = routed(parties, CLIENTS)
    whole, without = signed(parties, received, CLIENTS, range(3, 7)), signed(parties, received, range(6), range(3))
    with pytest.raises(ProtocolError, match="too few peers have confirmed"):
        parties[3].reveal(received[3], whole)
    with pytest.raises(ProtocolError, match="signature does not hold"):
        parties[3].reveal(received[3], whole.model_copy(update={"signatures": whole.signatures | without.signatures}))


def test_a_journal_repeats_an_answer_and_gives_no_other_and_forgets_earlier_rounds(tmp_path):
    first = Journal(tmp_path, 2).once("step", b"asked", lambda: {"x": np.arange(3)})
    assert Journal(tmp_path, 2).once("step", b"asked", pytest.fail)["x"].tolist() == first["x"].tolist()
    with pytest.raises(ProtocolError, match="for another request"):
        Journal(tmp_path, 2).once("step", b"other", pytest.fail)
    Journal(tmp_path, 3)
    assert not list(tmp_path.rglob("*.safetensors"))
    with pytest.raises(ProtocolError, match="round 3 has begun"):
        Journal(tmp_path, 2)


def test_a_sealed_model_opens_only_unchanged_in_its_round_for_its_readers(members):
    model = {"weights": np.arange(9, dtype=np.float32), "count": np.array(3)}
    sealed = seal(members[0], 4, b"first", model, {client: members[client].identity.card for client in (1, 2)})
    assert model["weights"].tobytes() not in sealed[CIPHERTEXT].tobytes()
    for reader, server_round in ((1, 4), (2, 4), (0, 9)):
        opened = unseal(members[reader], server_round, b"first", 0, sealed)
        assert (opened["weights"].tolist(), opened["count"].shape) == (model["weights"].tolist(), ())

    envelope = Envelope.from_array(sealed[ENVELOPE])

    def with_envelope(**changes):
        return sealed | {ENVELOPE: envelope.model_copy(update=changes).to_array()}

    for cause, (reader, server_round, sender, received) in {
        "not meant for this device": (members[3], 4, 0, sealed),
        "not meant": (replace(members[3], client=1), 4, 0, sealed),
        "from another round": (members[1], 5, 0, sealed),
        "a message was changed": (members[1], 5, 0, with_envelope(round=5)),
        "was changed": (members[1], 4, 0, sealed | {CIPHERTEXT: sealed[CIPHERTEXT] ^ 1}),
        "is another's": (members[1], 4, 2, sealed),
        "does not hold": (replace(members[1], terms=b"another run"), 4, 0, sealed),
        "said to be from": (members[1], 4, 1, sealed),
    }.items():
        with pytest.raises(ProtocolError, match=cause):
            unseal(reader, server_round, b"first", sender, received)
    with pytest.raises(ProtocolError, match="not on the fleet's roster"):
        seal(members[0], 4, b"first", model, {1: Identity.make(ec.generate_private_key(ec.SECP384R1())).card})
