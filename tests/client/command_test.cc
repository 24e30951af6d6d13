// The real command against the real server, as a shell runs it.

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/wait.h>

#include <csignal>
#include <cstdlib>

#include "tests/client/ranker_pipeline.h"
#include "tests/support/server_process.h"
#include "tests/support/temp_dir.h"

namespace tensorops {
namespace {

using testing::AllOf;
using testing::HasSubstr;

class CommandTest : public testing::Test {
 protected:
  CommandTest() { Restart({}); }

  void Restart(const std::vector<std::string>& flags) { server_.emplace(flags); }

  // The standard output of a script that must succeed.
  std::string Run(const std::string& script) {
    EXPECT_EQ(Execute(script), 0) << script << "\n" << ReadFile(capture_ / "err");
    return ReadFile(capture_ / "out");
  }

  // The standard error of a script that must fail.
  std::string Refusal(const std::string& script, int exit_status = 1) {
    EXPECT_EQ(Execute(script), exit_status) << script;
    return ReadFile(capture_ / "err");
  }

  void LoadItems() {
    Run("printf 'id,x,y\\n1,0.5,1.5\\n3,2.5,3.5\\n9007199254740993,-1,0\\n' >items.csv\n"
        "tensorops map load items items.csv");
  }

  // Independent of the order of the entries.
  std::string Contents(const std::string& map) {
    return Run("tensorops map export " + map + " --format csv | sort");
  }

  const TempDir directory_;
  std::optional<ServerProcess> server_;

 private:
  int Execute(const std::string& script) {
    WriteFile(capture_ / "script",
              "set -euo pipefail\nunset \"${!TENSOROPS_@}\"\n"
              "export LC_ALL=C PATH='" TENSOROPS_BINARIES "':$PATH TENSOROPS_ADDRESS=" +
                  server_->address() + "\ncd '" + directory_.path() + "'\n" + script + "\n");
    const std::string command = "cd '" + capture_.path() + "' && bash script </dev/null >out 2>err";
    const int status = std::system(command.c_str());
    return WIFEXITED(status) ? WEXITSTATUS(status) : -1;
  }

  const TempDir capture_;
};

TEST_F(CommandTest, Bucketizes) {
  EXPECT_EQ(Run("tensorops bucketize '[[-5,10000],[150,10],[5,100]]' -b 0,10,100"),
            "int32[3,2]\n0  3\n3  2\n1  3\n");
  EXPECT_EQ(Run("tensorops bucketize '[nan,inf,-inf,-0.0]' -b 0,1 -f json"), "[2, 2, 0, 1]\n");
  EXPECT_EQ(Run("tensorops bucketize -5,3 -b -1 -f json"), "[0, 1]\n");
  EXPECT_EQ(Run("tensorops bucketize 0.1 -b 0.1; tensorops bucketize 0.1 -b 0.1 --dtype float64"),
            "1\n0\n");
  EXPECT_EQ(Run("printf 'name;a;b\\nx;1;20\\ny;3;40\\n' | tensorops bucketize - --columns a,b "
                "--column-boundaries '[[2],[10,30]]' -f json"),
            "[[0, 1],\n [1, 2]]\n");
  EXPECT_THAT(Refusal("tensorops bucketize 1 -b 2,1"), HasSubstr("boundaries"));
}

TEST_F(CommandTest, Shuffles) {
  Run("seq 0 9 >rows.txt");
  EXPECT_EQ(Run("tensorops shuffle rows.txt --seed 1,2 -f json --permutation p.json; cat p.json"),
            "[0, 3, 8, 1, 5, 4, 9, 7, 6, 2]\n[0, 3, 8, 1, 5, 4, 9, 7, 6, 2]\n");
  EXPECT_EQ(Run("tensorops shuffle rows.txt --key 1 --counter 2,3 --alg threefry -f json"),
            "[4, 1, 5, 0, 7, 8, 6, 9, 3, 2]\n");
}

TEST_F(CommandTest, MergesAndSplits) {
  const std::string sharded = " --mask '[[0,2],[1,2],[0,2]]' --cores 2 --integer-type uint32";
  EXPECT_EQ(Run("tensorops merge-dedup 1,2,3,4 .5,.6 -o t.json" + sharded + "; cat t.json"),
            "[[1], [0.5], [2], [3], [0.6], [4]]\n");
  EXPECT_EQ(Run("tensorops split-dedup t.json" + sharded),
            "uint32[4]   [1, 2, 3, 4]\nfloat32[2]  [0.5, 0.6]\n");
  EXPECT_EQ(
      Run("tensorops split-dedup '[]' --mask '[]' --integers i.csv --floats f.csv; cat ?.csv"),
      "value:float32\nvalue:int64\n");
}

TEST_F(CommandTest, RunsAnyOpByName) {
  EXPECT_THAT(Run("tensorops op"), AllOf(HasSubstr("bucketize -> output\n  input  "),
                                         HasSubstr("  philox | threefry | auto_select\n")));
  EXPECT_EQ(Run("printf 'a,b\\n1,20\\n3,40\\n' | tensorops op bucketize input:a,b=- "
                "column_boundaries=2 column_boundaries=10,30 -f json"),
            "[[0, 1],\n [1, 2]]\n");
  EXPECT_EQ(Run("tensorops op stateless_shuffle value=0,1,2,3,4,5,6,7,8,9 key=1 counter=2,3 "
                "alg=threefry return_permutation=true --select permutation -f json"),
            "[4, 1, 5, 0, 7, 8, 6, 9, 3, 2]\n");
  EXPECT_EQ(
      Run("tensorops op merge_dedup_data integer_tensor=1,2 float_tensor=.5,.6 -f json "
          "'tuple_mask=[[0,2],[1,2]]' --dtype tuple_mask=int32 "
          "config.spmd_sharding.enabled=true config.spmd_sharding.num_cores_per_replica=2"),
      "{\"output.0\": [1],\n \"output.1\": [0.5],\n \"output.2\": [2],\n \"output.3\": [0.6]}\n");
  EXPECT_EQ(Run("tensorops op split_dedup_data 'input=[7]' 'input=[.5]' 'tuple_mask=[[0,1],[1,1]]' "
                "--dtype tuple_mask=int32 integer_type=int64"),
            "integer_tensor: int64[1]\n7\n\nfloat_tensor: float32[1]\n0.5\n");
  EXPECT_THAT(Refusal("tensorops op bucket input=1"), HasSubstr("there are bucketize"));
  EXPECT_THAT(Refusal("tensorops op bucketize inputs=1"), HasSubstr("it has input, boundaries"));
  EXPECT_THAT(Refusal("tensorops op bucketize input=1 input=2"), HasSubstr("given twice"));
  EXPECT_THAT(Refusal("tensorops op bucketize input=1 --dtype int32"), HasSubstr("FIELD=DTYPE"));
}

TEST_F(CommandTest, UsesATypedMap) {
  LoadItems();
  EXPECT_EQ(Run("tensorops map lookup items 3,99 --default 0 --found found.json; cat found.json"),
            "KEY  VALUE\n3    [2.5, 3.5]\n99   [0.0, 0.0]  (default)\n[true, false]\n");
  EXPECT_THAT(Refusal("tensorops map lookup items 9007199254740992"),
              HasSubstr("9007199254740992"));
  EXPECT_EQ(Run("tensorops map insert items 7 1,2; tensorops map lookup items 7 -f json"),
            "[1.0, 2.0]\n");
  EXPECT_EQ(Run("tensorops map erase items 1,2,3; tensorops map has items 1"),
            "Erased 2 entries\nfalse\n");
  EXPECT_EQ(Run("tensorops map size items; tensorops map keys items -f csv | sort"),
            "2\n7\n9007199254740993\nvalue:int64\n");
}

TEST_F(CommandTest, PoolsLookups) {
  LoadItems();
  const std::string lookup = "tensorops map lookup items ";
  EXPECT_EQ(Run(lookup + "'[[1,3],[3,0]]' --combiner mean --skip-key 0 --found f.json; cat f.json"),
            "float32[2,2]\n1.5  2.5\n2.5  3.5\n[[true, true],\n [true, false]]\n");
  EXPECT_EQ(Run(lookup + "1,3,99 --combiner sum --row-splits 0,2,2,3 --default 7 -f json"),
            "[[3.0, 5.0],\n [0.0, 0.0],\n [7.0, 7.0]]\n");
  EXPECT_THAT(Refusal(lookup + "1 --skip-key 0"), HasSubstr("need a --combiner"));
  EXPECT_THAT(Refusal(lookup + "1,3 --combiner median"), HasSubstr("sum, mean, sqrtn or max"));
  EXPECT_THAT(Refusal("tensorops map create m; tensorops map lookup m 1 --combiner sum"),
              HasSubstr("need a typed map"));
}

class PipelineCommandTest : public CommandTest {
 protected:
  PipelineCommandTest() {
    WriteFile(directory_ / "ranker.txtpb", kRankerPipeline);
    Restart({"--pipelines", directory_.path()});
    LoadItems();
  }

  const std::string inputs_ = " price=0.1,50 ids='[[1,3],[9007199254740993,1]]'";
  const std::string outputs_ = "{\"bucket\": [1, 2],\n \"pooled\": [[3.0, 5.0], [-0.5, 1.5]]}\n";
};

TEST_F(PipelineCommandTest, ListsPipelinesAndShowsThemAsFilesThatRun) {
  EXPECT_EQ(Run("tensorops pipeline list"),
            "NAME    INPUTS                                OUTPUTS\n"
            "ranker  ids: int64[-1,2], price: float32[-1]  bucket, pooled\n");
  EXPECT_EQ(Run("tensorops pipeline list -f json"),
            R"([{"name": "ranker", "inputs": {"ids": "int64[-1,2]", "price": "float32[-1]"}, )"
            R"("outputs": ["bucket", "pooled"]}])"
            "\n");
  Run("tensorops pipeline show ranker >a.txtpb; tensorops pipeline show ranker -f json >a.json\n"
      "(printf '\\xef\\xbb\\xbf'; sed 's/$/\\r/' a.json) >WINDOWS.JSON");
  for (const std::string source : {"ranker", "a.txtpb", "a.json", "WINDOWS.JSON"}) {
    EXPECT_EQ(Run("tensorops pipeline run -f json " + source + inputs_), outputs_);
  }
}

TEST_F(PipelineCommandTest, ReadsInputsAsDeclared) {
  Run("printf 'cost,a,b\\n0.1,1,3\\n50,9007199254740993,1\\n' >rows.csv");
  EXPECT_EQ(Run("tensorops pipeline run ranker price:cost=rows.csv ids:2-3=rows.csv -f json"),
            outputs_);
  EXPECT_EQ(Run("tensorops pipeline run ranker price=3 'ids=[]' -f json"),
            "{\"bucket\": [1],\n \"pooled\": []}\n");
  EXPECT_THAT(Refusal("tensorops shuffle '[[1,16777217]]' --dtype float32 --seed 1,2 -o ids.npy\n"
                      "tensorops pipeline run ranker price=1 ids=ids.npy"),
              HasSubstr("input \"ids\": element 1 is 16777216, which DT_FLOAT may already"));
}

TEST_F(PipelineCommandTest, PrintsOrSavesOutputs) {
  const std::string run = "tensorops pipeline run ranker" + inputs_;
  EXPECT_EQ(Run(run), "bucket: int32[2]\n1\n2\n\npooled: float32[2,2]\n 3.0  5.0\n-0.5  1.5\n");
  EXPECT_EQ(Run(run + " --select bucket -o b.json; cat b.json"), "[1, 2]\n");
  EXPECT_EQ(Run(run + " --output-dir out; ls out"), "bucket.npy\npooled.npy\n");
  EXPECT_EQ(Run(run + " --output-dir out -f csv; cat out/bucket.csv"), "value:int32\n1\n2\n");
  EXPECT_THAT(Refusal(run + " -o all.npy"), HasSubstr("--output-dir"));
  EXPECT_THAT(Refusal(run + " --select rows"), HasSubstr("the pipeline gives bucket, pooled"));
  Refusal(
      "sed 's|\"pooled\"|\"../escaped\"|' ranker.txtpb >up.txtpb\n"
      "tensorops pipeline run up.txtpb --output-dir out" +
      inputs_);
  Run("test ! -e escaped.npy -a ! -e all.npy");
}

TEST_F(PipelineCommandTest, NamesTheMistake) {
  Run("printf 'steps {\\n  nam: 1 }' >bad.txtpb; : >empty.txtpb");
  const std::pair<std::string, std::string> mistakes[] = {
      {"rank", "there is no pipeline \"rank\"; the server has ranker"},
      {"./ranker", "needs to end in .json or .txtpb"},
      {"absent.json", "absent.json"},
      {"bad.txtpb", "bad.txtpb: line 2"},
      {"empty.txtpb price=1", "empty.txtpb: it has no outputs"},
      {"ranker price=1", "also needs ids: int64[-1,2]"},
      {"ranker 1", "needs to be NAME=TENSOR"},
      {"ranker cost=1", "there is no input \"cost\""},
      {"ranker price=1 price=2", "given twice"},
      {"ranker price=1 'ids=[[1,2.5]]'", "ids: element [0][1] is \"2.5\""},
      {"ranker price=1 'ids=[[1,2,3]]'", "ids"}};
  for (const auto& [arguments, message] : mistakes) {
    EXPECT_THAT(Refusal("tensorops pipeline run " + arguments), HasSubstr(message));
  }
}

TEST_F(CommandTest, UsesAnUntypedMapAndMovesItThroughAPipe) {
  EXPECT_EQ(Run("tensorops map create list"), "Created list: 0 entries, untyped\n");
  Run("tensorops map insert list 7 apple\n"
      "tensorops map insert list 7 '[[1,2]]' --key-type int32 --value-type float16\n"
      "tensorops map export list -f pb | tensorops map load copy - --input-format pb");
  EXPECT_EQ(Run("tensorops map lookup copy 7; tensorops map lookup copy 7 --key-type int32"),
            "\"apple\"\nfloat16[1,2]\n1.0  2.0\n");
  EXPECT_EQ(Run("tensorops map erase copy 7; tensorops map size copy"), "Erased 1 entry\n1\n");
  EXPECT_THAT(Refusal("tensorops map export list -o list.csv"), HasSubstr(".pb"));
}

TEST_F(CommandTest, LoadsEachKindOfExportBack) {
  Run("printf '1,1,2,3,4\\n2,5,6,7,8\\n' |"
      "tensorops map load m - --key-type int32 --value-type 'float16[2,2]'");
  const std::string original = Contents("m");
  EXPECT_THAT(original, HasSubstr("key:int32,value[0][0]:float16"));
  for (const std::string extension : {"csv", "tsv", "json", "pb", "safetensors"}) {
    Run("e=" + extension + "; tensorops map export m -o m.$e; tensorops map load $e m.$e");
    EXPECT_EQ(Contents(extension), original);
  }
  Run("pair='--keys k.csv --values v.npy'; tensorops map export m $pair; tensorops map load p "
      "$pair");
  EXPECT_EQ(Contents("p"), original);
}

TEST_F(CommandTest, SaysHowItReadsAFileAndRehearsesWithoutAServer) {
  Run("seq 7 | sed 's/.*/&,\"[0.5, &]\"/; 1i id,v' | gzip >m.csv.gz");
  EXPECT_EQ(Run("tensorops map load m m.csv.gz --dry-run -a unix:absent 2>&1"),
            "Reading m.csv.gz as a table with commas and a header\n"
            "  key:   int64, from column 1 (\"id\")\n"
            "  value: float32[2], from column 2 (\"v\")\n"
            "KEY  VALUE\n1    [0.5, 1.0]\n2    [0.5, 2.0]\n3    [0.5, 3.0]\n4    [0.5, 4.0]\n"
            "5    [0.5, 5.0]\nWould load m: 7 entries, int64 -> float32[2]\n");
  LoadItems();
  const std::string original = Contents("items");
  Run("tensorops map load items m.csv.gz --replace --dry-run");
  EXPECT_THAT(Refusal("head -c -4 m.csv.gz | tensorops map load items - --replace"),
              HasSubstr("cut short"));
  EXPECT_EQ(Contents("items"), original);
}

TEST_F(CommandTest, NumbersTheRowsOfASideWithoutAFile) {
  Run("printf '[PAD]\\n\"\\n' >vocab.txt; tensorops shuffle '[[1.5,2],[1.5,2]]' --seed 1,2 -o "
      "w.safetensors\n"
      "tensorops map load rows --values w.safetensors; tensorops map load ids --keys vocab.txt\n"
      "tensorops map load both --keys vocab.txt --values w.safetensors");
  EXPECT_EQ(Run("tensorops map lookup rows 1 -f json; tensorops map lookup ids \"'\\\"'\" -f json\n"
                "tensorops map lookup both \"'[PAD]'\" -f json"),
            "[1.5, 2.0]\n1\n[1.5, 2.0]\n");
  // A name that no file has is still an inline string.
  EXPECT_EQ(Run("tensorops shuffle a.npz,b.safetensors --seed 1,2 -f csv | sort"),
            "\"a.npz\"\n\"b.safetensors\"\nvalue:string\n");
}

TEST_F(CommandTest, KeepsAnEncodingThroughAnExport) {
  Run("printf '1,0.1,0.7,0.3,-2\\n2,5,6,7,9\\n' >m.csv; tensorops map load m m.csv --encoding "
      "int4\n"
      "tensorops map create half --key-type int64 --value-type 'float32[4]' --encoding half\n"
      "tensorops map load plain m.csv; tensorops map export plain -o plain.pb\n"
      "tensorops map export m -o m.pb; tensorops map load copy m.pb");
  const auto get = [&](const std::string& map) { return Run("tensorops map get " + map); };
  EXPECT_THAT(get("copy"), HasSubstr("int4"));
  EXPECT_EQ(Contents("copy"), Contents("m"));
  EXPECT_NE(Contents("copy"), Contents("plain"));
  EXPECT_THAT(Refusal("tensorops map load other m.pb --encoding half"), HasSubstr("as int4"));

  Run("tensorops map load m m.csv --replace; tensorops map load copy m.csv --replace --encoding "
      "none");
  EXPECT_THAT(get("m"), HasSubstr("int4"));
  EXPECT_EQ(Contents("copy"), Contents("plain"));
  Run("tensorops map load m plain.pb --replace");
  EXPECT_EQ(Contents("m"), Contents("plain"));
  EXPECT_THAT(Refusal("tensorops map insert half 1 1e9,0,0,0"), HasSubstr("half"));
}

TEST_F(CommandTest, ParquetNeedsNoOtherProgram) {
  Run("printf 'id,x,y\\n7,0.5,1.5\\n' | tensorops map load m - 2>&1\n"
      "alone=$(command -v tensorops); PATH= $alone map export m -o m.parquet\n"
      "PATH= $alone map load n m.parquet 2>&1");
  EXPECT_EQ(Run("tensorops map export n -f csv"), Run("tensorops map export m -f csv"));
  EXPECT_THAT(Refusal("cat m.parquet | tensorops map load o -"), HasSubstr("not from a pipe"));
  EXPECT_THAT(Refusal("tensorops map export m -f parquet"), HasSubstr("needs --output"));
}

TEST_F(CommandTest, StreamsPastTheMessageLimit) {
  Restart({"--max-message-bytes", "2000000"});
  EXPECT_EQ(Run("seq 400000 | sed 's/.*/&,&/' | tee m.csv | tensorops map load m -"),
            "Loaded m: 400000 entries, int64 -> int64\n");
  Run("tensorops map export m -f csv | tail -n +2 | sort -n | cmp - m.csv");
}

TEST_F(CommandTest, TakesALargeReplyWithNoOption) {
  EXPECT_EQ(Run("tensorops map create m --key-type int64 --value-type 'float32[128]' >/dev/null\n"
                "seq 10000 | tensorops map lookup m - --default 1 -f npy | wc -c"),
            std::to_string(128 + 10'000 * 128 * sizeof(float)) + "\n");
}

TEST_F(CommandTest, ReplacesAMapOnlyAsFarAsItIsAsked) {
  LoadItems();
  const std::string original = Contents("items");
  Run(": >empty.csv; printf '5,1,2\\n5,3,4\\n' >whole.csv; echo 5,1 >narrow.csv\n"
      "(seq 200000 | sed 's/$/,1,2/'; echo 7,oops,2) >late.csv");
  const std::string load = "tensorops map load items ";
  EXPECT_THAT(Refusal(load + "whole.csv"), HasSubstr("--replace"));
  EXPECT_THAT(Refusal(load + "empty.csv --replace"), HasSubstr("--allow-empty"));
  EXPECT_THAT(Refusal(load + "narrow.csv --replace"), HasSubstr("--allow-spec-change"));
  EXPECT_THAT(Refusal(load + "whole.csv --replace --expect-id 1"), HasSubstr("id"));
  EXPECT_THAT(Refusal(load + "late.csv --replace"), HasSubstr("late.csv: line 200001, column 2"));
  EXPECT_EQ(Contents("items"), original);

  // The map's own types settle those of the whole numbers.
  EXPECT_EQ(Run(load + "whole.csv --replace"),
            "Loaded items: 1 entry, int64 -> float32[2]\n"
            "1 row repeated a key; the last of each was kept.\n");
  EXPECT_EQ(Run(load + "empty.csv --replace --allow-empty"),
            "Loaded items: 0 entries, int64 -> float32[2]\n");
}

TEST_F(CommandTest, CopiesSwapsAndDeletes) {
  LoadItems();
  Run("tensorops map copy items next; tensorops map erase next 1\n"
      "id=$(tensorops map get next | awk '$1 == \"id\" { print $2 }')\n"
      "tensorops map swap next items --expect-id $id");
  EXPECT_EQ(Run("tensorops map list | awk '{ print $1, $4 }'"), "NAME SIZE\nitems 2\nnext 3\n");
  EXPECT_THAT(Refusal("tensorops map delete next --expect-id 1"), HasSubstr("id"));
  EXPECT_THAT(Refusal("tensorops map delete next; tensorops map get next"), HasSubstr("map list"));
  EXPECT_THAT(Run("tensorops map list -f json"),
              HasSubstr(R"([{"name": "items", "key_type": "int64", "value_type": "float32[2]")"));
}

TEST_F(CommandTest, LeavesNoHalfWrittenFile) {
  Run("echo old >out.json; printf 'key:string,value:int8\\na,1\\n\\xff,2\\n' | tensorops map load "
      "m -");
  EXPECT_THAT(Refusal("tensorops map export m -o out.json"), HasSubstr("not UTF-8"));
  EXPECT_THAT(Refusal("tensorops shuffle a,b --seed 1,2 --permutation p.npy -o out.npy"),
              HasSubstr("cannot be written"));
  EXPECT_THAT(Refusal("tensorops map export m --keys a.csv --values ./a.csv"), HasSubstr("both"));
  EXPECT_EQ(Run("ls -A; cat out.json"), "out.json\nold\n");
  EXPECT_THAT(Refusal("tensorops map export m >/dev/full"), HasSubstr("No space left"));
}

TEST_F(CommandTest, SaysWhatToDo) {
  EXPECT_THAT(Refusal("tensorops health --address unix:absent"),
              AllOf(HasSubstr("unix:absent"), HasSubstr("scripts/serve")));
  EXPECT_THAT(Refusal("tensorops shuffle absent.csv --seed 1,2"), HasSubstr("open absent.csv"));
  EXPECT_THAT(Refusal("touch rows; tensorops shuffle rows --seed 1,2"), HasSubstr("./rows"));
  EXPECT_THAT(Refusal("tensorops map lookup m", 2), HasSubstr("tensorops map lookup --help"));
  EXPECT_THAT(Run("tensorops map load --help"), HasSubstr("Examples:"));
}

TEST_F(CommandTest, ReportsHealth) {
  Restart({"--drain-delay", "60", "--threads", "3"});
  EXPECT_EQ(Run("tensorops health"), "SERVING\n");
  EXPECT_THAT(Run("tensorops info -f json"), HasSubstr(R"("threads": 3, "store": "memory")"));
  server_->Signal(SIGTERM);
  EXPECT_TRUE(Eventually([&] { return Run("tensorops health || true") == "NOT_SERVING\n"; }));
  EXPECT_THAT(Refusal("tensorops health"), HasSubstr("shutting down"));
}

TEST_F(CommandTest, SendsAToken) {
  Run("echo 0123456789abcdef0123456789abcdef >token; echo \"read-write $(cat token)\" >tokens");
  Restart({"--tokens", directory_ / "tokens"});
  EXPECT_THAT(Refusal("tensorops bucketize 1 -b 0"), HasSubstr("--token-file"));
  EXPECT_EQ(Run("tensorops bucketize 1 -b 0 --token-file token\n"
                "TENSOROPS_TOKEN=$(cat token) tensorops bucketize 1 -b 2"),
            "1\n0\n");
}

TEST_F(CommandTest, UsesMutualTls) {
  Run("for name in server client; do\n"
      "  openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=$name \\\n"
      "    -addext subjectAltName=DNS:$name.test -keyout $name.key -out $name.pem\n"
      "done");
  Restart({"--tls-cert", directory_ / "server.pem", "--tls-key", directory_ / "server.key",
           "--tls-client-ca", directory_ / "client.pem"});
  const std::string call = "tensorops bucketize 1 -b 0";
  const std::string identity = " --client-cert client.pem --client-key client.key";
  const std::string trust = " --ca-cert server.pem --server-name server.test";
  EXPECT_EQ(Run(call + identity + trust), "1\n");
  EXPECT_THAT(Refusal(call), HasSubstr("--tls"));
  EXPECT_THAT(Refusal(call + identity + " --ca-cert server.pem"), HasSubstr("certificates"));
  EXPECT_THAT(Refusal(call + identity + " --ca-cert client.pem --server-name server.test"),
              HasSubstr("certificates"));
}

TEST_F(CommandTest, RunsTheQuickstart) {
  EXPECT_EQ(Run("tensorops-quickstart $TENSOROPS_ADDRESS; tensorops map list -f json"),
            "4.5: 0\n19: 0.05\n250: 0.2\n[]\n");
}

}  // namespace
}  // namespace tensorops
