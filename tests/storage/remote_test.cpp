// Only builds requests: nothing here is sent.
#include "storage/remote/remote.h"

#include <cstdlib>
#include <map>

#include "base/url.h"
#include "storage/remote/download.h"
#include "tests/support/catch.h"
#include "tests/support/folder.h"

namespace trainer {
namespace {

using Variables = std::map<std::string, std::string>;

Request request_for(const std::string& location, const Variables& variables = {}, std::string_view file = "a.mds") {
  for (const char* name :
       {"AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_REGION", "AWS_DEFAULT_REGION",
        "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "S3_ENDPOINT_URL", "AWS_CA_BUNDLE", "SSL_CERT_FILE",
        "CURL_CA_BUNDLE", "AWS_PROFILE", "AWS_SHARED_CREDENTIALS_FILE"}) {
    ::unsetenv(name);
  }
  for (const auto& [name, value] : variables) ::setenv(name.c_str(), value.c_str(), 1);
  return RemoteFolder(location, "index.json").request(file);
}

std::string refusal(const std::string& location, const Variables& variables = {}) {
  return test::refusal_of([&] { request_for(location, variables); });
}

TEST_CASE("a bucket is found at Amazon by its name and region") {
  CHECK(request_for("s3://data/c4").url == "https://data.s3.us-east-1.amazonaws.com/c4/a.mds");
  CHECK(request_for("s3://my.data", {{"AWS_DEFAULT_REGION", "eu-west-1"}}).url ==
        "https://s3.eu-west-1.amazonaws.com/my.data/a.mds");
  CHECK(request_for("s3://data/index.json", {{"AWS_REGION", "cn-north-1"}, {"AWS_DEFAULT_REGION", "x"}}).url ==
        "https://data.s3.cn-north-1.amazonaws.com.cn/a.mds");
}

TEST_CASE("the most specific variable wins") {
  Variables variables{{"S3_ENDPOINT_URL", "http://c"}, {"CURL_CA_BUNDLE", "c.pem"}};
  CHECK(request_for("s3://data", variables).url == "http://c/data/a.mds");
  CHECK(request_for("s3://data", variables).ca_bundle == "c.pem");
  variables.insert({{"AWS_ENDPOINT_URL", "http://b:9000/"}, {"SSL_CERT_FILE", "b.pem"}});
  CHECK(request_for("s3://data", variables).url == "http://b:9000/data/a.mds");
  variables.insert({{"AWS_ENDPOINT_URL_S3", "https://a/s3"}, {"AWS_CA_BUNDLE", "a.pem"}});
  CHECK(request_for("s3://data", variables).url == "https://a/s3/data/a.mds");
  CHECK(request_for("s3://data", variables).ca_bundle == "a.pem");
  CHECK(request_for("https://host", variables).ca_bundle == "b.pem");
}

TEST_CASE("keys come from the environment, or from a credentials file that it names") {
  const test::Folder home;
  const fs::path file = home.write(".aws/credentials",
                                   "[default]\naws_access_key_id=a\naws_secret_access_key=b\n"
                                   "[ other ]\r\n# aws_session_token = no\r\nAWS_ACCESS_KEY_ID = c\r\n"
                                   "aws_secret_access_key = d=\r\n[half]\naws_access_key_id=e\n");
  const auto keys = [&](Variables variables) {
    variables["HOME"] = home.path();
    const S3Keys found = request_for("s3://data", variables).s3.value_or(S3Access{}).key_ring->keys();
    return found.id + "," + found.secret + "," + found.session_token;
  };
  CHECK(keys({}) == ",,");
  CHECK(keys({{"AWS_SHARED_CREDENTIALS_FILE", file}}) == "a,b,");
  CHECK(keys({{"AWS_PROFILE", "other"}}) == "c,d=,");
  CHECK(keys({{"AWS_PROFILE", "other"}, {"AWS_ACCESS_KEY_ID", "x"}, {"AWS_SECRET_ACCESS_KEY", "y"}}) == "x,y,");
  CHECK_THAT(refusal("s3://data", {{"AWS_PROFILE", "half"}, {"AWS_SHARED_CREDENTIALS_FILE", file}}),
             ContainsSubstring("the profile [half] of " + file.string() + " has no usable"));
}

TEST_CASE("a session token needs libcurl 7.86") {
  const auto objection = [](const char* token, unsigned version) {
    return test::refusal_of([&] { require_signable({"id", "secret", token}, version); });
  };
  CHECK_THAT(objection("token", 0x075501), ContainsSubstring("libcurl 7.85 cannot sign a session token"));
  CHECK(objection("token", 0x075600).empty());
  CHECK(objection("", 0x075100).empty());
}

TEST_CASE("names are encoded once, and a query goes with every file") {
  CHECK(request_for("s3://data/a b=%", {{"AWS_ENDPOINT_URL", "http://e"}}, "x/?#+.mds").url ==
        "http://e/data/a%20b%3D%25/x/%3F%23%2B.mds");
  const Request request = request_for("HTTPS://me:word@host/a%2Bb c\r\n/index.json?key=1#top", {}, "%2e");
  CHECK(request.url == "https://me:word@host/a%2Bb%20c%0D%0A/%252e?key=1");
}

TEST_CASE("a location is shown without its secrets") {
  CHECK(without_secrets("https://me:word@host:8/a?key=c@d") == "https://host:8/a");
  CHECK(without_secrets("https://host/a@b#c") == "https://host/a@b");
  CHECK(without_secrets("https://me:123/word@host/a") == "https://host/a");
  CHECK(without_secrets("https://me:a@b/word@host/a") == "https://host/a");
  CHECK(without_secrets("s3://key:se/cr?et@data/a") == "s3://data/a");
  CHECK(without_secrets("data/what?@") == "data/what?@");
}

TEST_CASE("settings that could change the meaning of a request are refused") {
  CHECK_THAT(refusal("gs://data"), ContainsSubstring("gs:// is not supported"));
  CHECK_THAT(refusal("s3://key:secret@data"), ContainsSubstring("s3://data/: write s3://BUCKET"));
  CHECK_THAT(refusal("s3://"), ContainsSubstring("write s3://BUCKET"));
  CHECK_THAT(refusal("s3://data", {{"AWS_REGION", "other.example/"}}), ContainsSubstring("AWS_REGION holds"));
  CHECK_THAT(refusal("s3://data", {{"AWS_SESSION_TOKEN", "a\r\nb: c"}}), ContainsSubstring("AWS_SESSION_TOKEN holds"));
  CHECK_THAT(refusal("s3://data", {{"AWS_ACCESS_KEY_ID", "id"}}), ContainsSubstring("set both"));
  CHECK_THAT(refusal("s3://data", {{"AWS_ENDPOINT_URL", "file:///"}}), ContainsSubstring("must begin with http"));
}

}  // namespace
}  // namespace trainer
