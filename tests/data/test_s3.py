import pytest
from moto.server import ThreadedMotoServer
from pyarrow import fs

from bigkge.data.dataset import Dataset
from bigkge.data.prepare import prepare
from bigkge.errors import UserError
from bigkge.location import Location


@pytest.fixture
def bucket(monkeypatch):
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    settings = {"ACCESS_KEY_ID": "test", "SECRET_ACCESS_KEY": "test", "REGION": "us-east-1"}
    for name, value in {**settings, "ENDPOINT_URL_S3": endpoint, "EC2_METADATA_DISABLED": "true"}.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    fs.S3FileSystem(endpoint_override=endpoint, region="us-east-1", allow_bucket_creation=True).create_dir("graphs")
    yield Location.of("s3://graphs")
    server.stop()


def test_a_dataset_is_prepared_replaced_and_read_on_s3(bucket, tmp_path):
    (bucket / "splits/train.tsv").write_text("a\tr\tb\nb\tr\tc\n")
    (bucket / "splits/test.tsv").write_text("c\tr\ta\n")
    prepare(bucket / "splits/test.tsv", bucket / "graph")
    with pytest.raises(UserError, match="--overwrite"):
        prepare(bucket / "splits", bucket / "graph")
    prepare(bucket / "splits", bucket / "graph", overwrite=True)
    dataset = Dataset.open(bucket / "graph")
    assert dataset.fingerprint == prepare(bucket / "splits", Location.of(tmp_path / "graph"))["fingerprint"]
    assert next(dataset.batches("test")).tolist() == [[2, 0, 0]]
    assert dataset.entity_names.ids(["c"]).tolist() == [2]
    assert [child.name for child in bucket.children()] == ["graph", "splits"]
