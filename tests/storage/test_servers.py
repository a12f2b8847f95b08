"""Real servers: nginx for https, and SeaweedFS for S3."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from driving import NewProbe, Refusal, move_shard, shard_name, write_rows
from servers import S3, Nginx, wait_until

ODD_NAME = "part=1/é +%41?#&.mds"


def test_https_gives_what_the_folder_does(new_probe: NewProbe, nginx: Nginx, data: Path) -> None:
    rows = write_rows(data)
    move_shard(data, 1, ODD_NAME)
    probe, url = new_probe(**nginx.env), nginx.publish(data)
    assert probe.open(url) == probe.open(data) | {"uses_cache": True}
    wait_until(lambda: nginx.requests(url))  # nginx logs after it answers
    assert nginx.requests(url) == ["index.json"]
    assert probe.read_all(f"{url}/index.json") == rows


def test_an_unknown_certificate_is_refused(new_probe: NewProbe, nginx: Nginx, data: Path) -> None:
    with pytest.raises(Refusal, match="certificate.*SSL_CERT_FILE"):
        new_probe().open(nginx.publish(data))


def test_a_redirect_must_stay_encrypted(new_probe: NewProbe, nginx: Nginx, data: Path) -> None:
    rows = write_rows(data)
    probe, url = new_probe(**nginx.env), nginx.publish(data)
    assert probe.read_all(url.replace("/set", "/moved/set")) == rows
    with pytest.raises(Refusal, match="only to https"):
        probe.open(url.replace("/set", "/down/set"))


def test_processes_download_each_shard_once(new_probe: NewProbe, nginx: Nginx, data: Path) -> None:
    shards = 24
    rows, url = write_rows(data, shards, compressed=True), nginx.publish(data)

    def read(_: int) -> list[list[int]]:
        probe = new_probe(**nginx.env)
        probe.open(url, patience=30_000)
        probe("prefetch", "a", *range(shards))
        return probe.read(range(len(rows)), threads=3)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(read, range(4))) == [rows] * 4
    wait_until(lambda: len(nginx.requests(url)) >= 4 + shards)
    assert Counter(nginx.requests(url)) == {"index.json": 4} | {f"{shard_name(i)}.gz": 1 for i in range(shards)}


def test_s3_takes_the_signature(new_probe: NewProbe, s3: S3, tmp_path: Path) -> None:
    data = tmp_path / "year=2024 +é"
    rows = write_rows(data)
    move_shard(data, 1, ODD_NAME)
    probe, url = new_probe(**s3.env, AWS_REGION="eu-west-1"), s3.publish(data)
    assert probe.read_all(url) == rows
    with pytest.raises(Refusal, match=r"absent/index.json: HTTP status 404 \(NoSuchKey\)"):
        probe.open(f"{url}/absent")


def test_s3_turns_a_wrong_key_away(new_probe: NewProbe, s3: S3, data: Path) -> None:
    write_rows(data)
    with pytest.raises(Refusal, match=r"403 \(SignatureDoesNotMatch\); access is denied to the keys"):
        new_probe(**s3.env | {"AWS_SECRET_ACCESS_KEY": "wrong"}).open(s3.publish(data))


def test_without_keys_only_a_public_bucket_opens(new_probe: NewProbe, s3: S3, data: Path) -> None:
    rows = write_rows(data, compressed=True)
    probe = new_probe(**s3.anonymous_env)
    assert probe.read_all(s3.publish(data, "public")) == rows
    with pytest.raises(Refusal, match="403.*AWS_SECRET_ACCESS_KEY are not set"):
        probe.open(s3.publish(data))
