#include "client/cli/grammar.h"

#include <absl/strings/match.h>

#include "common/uri.h"
#include "common/version.h"

namespace ballast::cli {
namespace {

constexpr int64_t kMostSteps = 100'000'000'000;

class Declarations {
 public:
  explicit Declarations(Grammar& grammar)
      : app_(grammar.app), arguments_(grammar.arguments), chosen_(grammar.chosen) {}

  void DeclareAll() {
    app_.set_version_flag("--version", kVersion);
    app_.require_subcommand(1);
    app_.footer(
        "JOB is an id or a name. Exit status: 0 done, 1 failed, 2 wrong usage.\n"
        "Example: ballast init && ballast run job.yaml");
    DeclareStarting();
    DeclareLaunch();
    DeclareSteering();
    DeclareReports();
    DeclareHistory();
    DeclareCluster();
    DeclareCheckpoints();
    DeclareAccess();
    DeclareSetup();
  }

 private:
  CLI::App* AddGroup(const std::string& name, const std::string& what, const std::string& example) {
    CLI::App* group = app_.add_subcommand(name, what);
    group->footer("Example: ballast " + example);
    return group->require_subcommand(1);
  }

  CLI::App* Add(CLI::App* parent, const std::string& name, Command command, const std::string& what,
                const std::string& example) {
    CLI::App* app = parent->add_subcommand(name, what);
    app->footer("Example: ballast " + example);
    app->add_flag("--json", arguments_.json, "Print the API's message as JSON");
    app->callback([&chosen = chosen_, command] { chosen = command; });
    return app;
  }

  CLI::App* AddForJob(const std::string& name, Command command, const std::string& what,
                      const std::string& more = "") {
    CLI::App* app = Add(&app_, name, command, what, name + " fashion" + more);
    app->add_option("JOB", arguments_.job, "The job's id or name")->required();
    return app;
  }

  CLI::Option* AddDirectory(CLI::App* app, const std::string& what) {
    return app->add_option("--dir", arguments_.directory, what)
        ->check([](const std::string& uri) -> std::string {
          if (uri.empty()) return "is empty";
          const bool is_other = absl::StrContains(uri, "://") && !IsS3(uri);
          return is_other ? "must be a folder or an s3:// URI" : "";
        });
  }

  // For a job of the cluster, or the one in a launch's directory.
  CLI::App* AddReport(CLI::App* parent, const std::string& name, Command command,
                      const std::string& what, const std::string& more = "") {
    const std::string group = parent == &app_ ? "" : parent->get_name() + " ";
    CLI::App* app = Add(parent, name, command, what, group + name + " fashion" + more);
    CLI::Option* job = app->add_option("JOB", arguments_.job, "The job's id or name");
    CLI::Option* directory =
        AddDirectory(app, "In place of JOB: the directory of a `ballast launch`")->excludes(job);
    app->callback([&chosen = chosen_, command, job, directory] {
      if (job->empty() && directory->empty()) throw CLI::RequiredError("JOB");
      chosen = command;
    });
    return app;
  }

  void AddOverrides(CLI::App* app) {
    app->add_option("--workers", arguments_.workers, "N or MIN:MAX");
    app->add_option("--workdir", arguments_.workdir, "A folder of code to pack and send");
    AddSet(app);
  }

  void AddSet(CLI::App* app) {
    app->add_option("--set", arguments_.sets, "FIELD=VALUE, such as training.optimizer.lr=0.1")
        ->allow_extra_args(false);
  }

  void AddLrScale(CLI::App* app, const std::string& more = "") {
    app->add_option("--lr-scale", arguments_.lr_scale,
                    "Multiply the program's learning rates by this from here on" + more);
  }

  void DeclareStarting() {
    for (CLI::App* app :
         {Add(&app_, "run", Run, "Submit a job and follow it, on a local cluster if none is up",
              "run job.yaml --workers 1:4"),
          Add(&app_, "submit", Submit, "Queue a job and print its id", "submit job.yaml")}) {
      app->add_option("FILE", arguments_.file, "A job in YAML or JSON; or give -- COMMAND...");
      app->add_option("--request-id", arguments_.request_id,
                      "Makes a repeat of this command return the same job");
      app->add_flag("--dry-run", arguments_.dry_run, "Check the job, and submit nothing");
      AddOverrides(app);
    }
    app_.get_subcommand("submit")
        ->add_option("--grid", arguments_.grid,
                     "NAME=A,B,C: a job for each value, of a field or of {NAME} in the command")
        ->allow_extra_args(false);
    CLI::App* resume =
        Add(&app_, "resume", Resume,
            "Continue a job on any number of workers; -- COMMAND... replaces its command",
            "resume fashion --workers 3");
    resume->add_option("JOB", arguments_.job, "The job's id or name");
    resume->add_option("--from", arguments_.uri,
                       "A checkpoint to continue from, as a new job: a URI, JOB@best or JOB@STEP");
    resume->add_flag("-f,--follow", arguments_.follow, "Follow the job, as run does");
    AddOverrides(resume);
    AddLrScale(resume, ". A running job is paused first");
  }

  void DeclareLaunch() {
    CLI::App* app = Add(&app_, "launch", LaunchRun,
                        "Run a job on the nodes of an allocation, with this command on each",
                        "launch --dir runs/first -- python train.py");
    app->add_option("FILE", arguments_.file, "A job in YAML or JSON; or give -- COMMAND...");
    AddDirectory(app, "The run's folder or s3:// URI, which every node sees")->required();
    app->add_option("--workers", arguments_.workers, "N or MIN:MAX (default: every slot)");
    AddSet(app);
    app->add_option("--cpu-slots", arguments_.cpu_slots,
                    "CPU workers on this node (default: 1, or none with GPUs)")
        ->check(CLI::Range(0, 4096));
    app->add_option("--nodes", arguments_.nodes,
                    "How many to expect (default: Slurm's count, or 1)")
        ->check(CLI::Range(1, 4096));
    app->add_option("--interface", arguments_.interface,
                    "The network interface on which the nodes reach each other");
    app->add_flag("--requeue", arguments_.requeue,
                  "Have Slurm requeue the job after its time limit or a pre-emption");
    app->add_option("--heartbeat-timeout", arguments_.heartbeat_timeout,
                    "Seconds of silence after which a node is lost (default: 10)")
        ->envname("BALLAST_HEARTBEAT_TIMEOUT")
        ->check(CLI::Range(2.0, 86400.0));
    app->add_option("--grace", arguments_.grace,
                    "Seconds that workers get to leave after SIGTERM (default: 120)")
        ->check(CLI::NonNegativeNumber);
    app->add_option("--patience", arguments_.patience,
                    "Seconds to wait for a directory or a coordinator that is away (default: 600)")
        ->envname("BALLAST_WORKER_PATIENCE")
        ->check(CLI::Range(5.0, 1e7));
    app->add_flag("--result", arguments_.only_result,
                  "Start nothing, and exit with 0 only if this job has succeeded");
  }

  void DeclareSteering() {
    AddForJob("pause", Pause, "Save a job and free its slots");
    AddForJob("resize", Resize, "Change the workers of a running job", " 2:8")
        ->add_option("WORKERS", arguments_.workers, "N or MIN:MAX")
        ->required();
    AddReport(&app_, "wait", Wait, "Wait for jobs, and exit with their result")
        ->add_option("MORE", arguments_.jobs, "Further jobs. Any may be a shell pattern of names");
    AddForJob("cancel", Cancel, "Stop a job without saving");
    AddForJob("delete", Delete, "Forget a finished or paused job, with its metrics and logs")
        ->add_flag("--checkpoints", arguments_.checkpoints, "Delete its checkpoints too");
  }

  void DeclareReports() {
    CLI::App* list = Add(&app_, "list", List, "List the newest jobs, and unfinished ones",
                         "list --state queued,running --name 'resnet*' --watch");
    list->add_option("--state", arguments_.states, "Only jobs in these states")->delimiter(',');
    list->add_option("--name", arguments_.name, "Only jobs whose name fits this shell pattern");
    CLI::Option* owner = list->add_option("--owner", arguments_.owner, "Only this token's jobs");
    list->add_flag("--mine", arguments_.mine, "Only your own jobs")->excludes(owner);
    CLI::Option* limit = list->add_option("--limit", arguments_.limit, "How many of the newest")
                             ->check(CLI::Range(1, 10000));
    list->add_flag("-a,--all", arguments_.all, "Every job, however many")->excludes(limit);
    list->add_flag("-w,--watch", arguments_.watch, "Keep the list up to date until Ctrl-C");
    list->add_option("--metric", arguments_.metrics, "Show these metrics' last values too")
        ->delimiter(',');
    CLI::Option* sort = list->add_option("--sort", arguments_.sort,
                                         "Order by this metric's last value, best first");
    list->add_flag("--reverse", arguments_.reverse, "Turn that order round")->needs(sort);
    CLI::App* compare = Add(&app_, "compare", Compare,
                            "Show jobs' differing settings, their metrics and their curves",
                            "compare 'train-lr=*' --metric eval_loss");
    compare->add_option("JOB", arguments_.jobs, "Ids, names or shell patterns of names")
        ->required();
    compare->add_option("--metric", arguments_.metric, "Whose curves to draw (default: loss)");
    AddReport(&app_, "status", Status, "Show a job, its workers and why it waits or failed");
    AddReport(&app_, "events", Events, "Show what has happened to a job");
    CLI::App* metrics = AddReport(&app_, "metrics", Metrics, "Show a job's metrics, step by step",
                                  " --csv > loss.csv");
    metrics->add_flag("--csv", arguments_.csv, "Print CSV, with every digit")->excludes("--json");
    metrics
        ->add_option("--tensorboard", arguments_.tensorboard, "Write an event file to this folder")
        ->excludes("--json", "--csv");
    CLI::App* logs = AddReport(&app_, "logs", Logs, "Show the output of a job's workers", " -f");
    logs->add_flag("-f,--follow", arguments_.follow, "Go on while the job does");
    logs->add_option("--rank", arguments_.rank, "Only this rank's");
    logs->add_option("--worker", arguments_.worker,
                     "Only that of the process with this id in --json");
  }

  void DeclareHistory() {
    CLI::App* check = Add(&app_, "check", Check, "Find out whether a program keeps its bits",
                          "check -- python train.py");
    check->add_option("FILE", arguments_.file, "A job in YAML or JSON; or give -- COMMAND...");
    AddSet(check);
    AddForJob("diff", DiffRuns, "Find the first step at which two jobs part", " fashion-2")
        ->add_option("OTHER", arguments_.second, "The other job's id or name")
        ->required();
    CLI::App* replay =
        AddForJob("replay", Replay,
                  "Take a job's step again here, and show it; -- COMMAND... runs another command",
                  " --step 80000 -- python -m pdb train.py");
    replay->add_option("--step", arguments_.step, "Which; the first is 1")
        ->required()
        ->check(CLI::Range(int64_t{1}, kMostSteps));
    replay->add_option("--keep", arguments_.uri, "Save the state after it under this folder");
    CLI::App* fork =
        AddForJob("fork", Fork, "Start a new job from one of a job's steps, and print its id",
                  " --step 300 --set training.optimizer.lr=0.001");
    fork->add_option("--step", arguments_.step, "The last step that both jobs share")
        ->required()
        ->check(CLI::Range(int64_t{0}, kMostSteps));
    fork->add_option("--name", arguments_.name, "The new job's (default: JOB-at-STEP)");
    AddOverrides(fork);
    AddLrScale(fork);
  }

  void DeclareCluster() {
    Add(&app_, "up", Up, "Start a local cluster under $BALLAST_HOME", "up --cpu-slots 4")
        ->add_option("--cpu-slots", arguments_.cpu_slots,
                     "CPU workers (default: one per core, or none with GPUs)")
        ->check(CLI::Range(0, 4096));
    Add(&app_, "down", Down, "Stop the local cluster; running jobs save first", "down");
    Add(&app_, "nodes", Nodes, "List the nodes, their slots and the jobs on them", "nodes");
    CLI::App* drain = Add(&app_, "drain", Drain, "Move the workers off a node", "drain node-b");
    drain->add_option("NODE", arguments_.node, "The node's name")->required();
    CLI::Option* undo = drain->add_flag("--undo", arguments_.undo, "Put the node back in service");
    drain->add_option("--slot", arguments_.slot, "Put back only this slot, which an audit withdrew")
        ->needs(undo);
  }

  void DeclareCheckpoints() {
    CLI::App* group = AddGroup("checkpoint", "List, check, compare, import and export checkpoints",
                               "checkpoint list fashion");
    AddReport(group, "list", ListCheckpoints, "List a job's checkpoints");
    const auto add = [&](const std::string& name, Command command, const std::string& what,
                         const std::string& more) {
      CLI::App* app =
          Add(group, name, command, what, "checkpoint " + name + " fashion@best" + more);
      app->add_option("URI", arguments_.uri, "A checkpoint's folder, or JOB, JOB@best or JOB@STEP")
          ->required();
      return app;
    };
    add("path", PrintPath, "Print the URI that a job's checkpoint has", "");
    add("inspect", Inspect, "Show what a checkpoint holds", "");
    add("verify", Verify, "Check every byte of a checkpoint", "");
    add("diff", Diff, "List the tensors in which two checkpoints differ", " saved/b")
        ->add_option("OTHER", arguments_.second, "The other checkpoint")
        ->required();
    CLI::App* exporter =
        add("export", Export, "Write a module's tensors under plain names", " model.safetensors");
    exporter
        ->add_option("OUT", arguments_.second,
                     "A .safetensors or .pt file, or a folder for Transformers or PEFT")
        ->required();
    exporter->add_option("--key", arguments_.key, "The module to write (default: model)");
    exporter->add_flag("--ema", arguments_.ema, "Write the moving average of the model");
    exporter->add_flag("--with-optimizer", arguments_.with_optimizer,
                       "Write all that plain PyTorch needs to go on");
    CLI::App* importer =
        Add(group, "import", Import, "Make a checkpoint of a PyTorch or safetensors one",
            "checkpoint import model.pt saved/a");
    importer->add_option("FILE", arguments_.file, "A file, or a Hugging Face folder")->required();
    importer->add_option("URI", arguments_.uri, "The new checkpoint's folder")->required();
    importer->add_option("--key", arguments_.key,
                         "Where in the file the weights are, or a checkpoint's module");
    importer->add_flag("--ema", arguments_.ema, "Take the file's moving average as the weights");
  }

  void DeclareAccess() {
    Add(&app_, "dashboard", Dashboard, "Print a link that signs in to the dashboard", "dashboard");
    CLI::App* group = AddGroup("token", "Create, list and revoke tokens", "token create ana");
    CLI::App* create = Add(group, "create", CreateToken, "Make a token, and print it this once",
                           "token create ana --role user --max-slots 8");
    create->add_option("NAME", arguments_.name, "Whose it is")->required();
    create->add_option("--role", arguments_.role, "What it may do (default: user)")
        ->check(CLI::IsMember({"admin", "user", "viewer", "agent"}));
    create->add_option("--max-slots", arguments_.max_slots, "For all of a user's jobs together");
    create->add_option("--max-priority", arguments_.max_priority, "For each of a user's jobs");
    Add(group, "list", ListTokens, "List the tokens", "token list");
    Add(group, "revoke", RevokeToken, "Refuse a token from now on", "token revoke ana")
        ->add_option("NAME", arguments_.name, "Whose it is")
        ->required();
  }

  void DeclareSetup() {
    Add(&app_, "doctor", Doctor, "Check the driver, the GPUs, /dev/shm, the store and the server",
        "doctor")
        ->add_option("--store", arguments_.uri, "A folder or s3:// URI (default: the server's)");
    CLI::App* demo =
        Add(&app_, "demo", Demo,
            "Train one job undisturbed, then through a kill and a resize, and compare the bits",
            "demo");
    demo->add_option("--data", arguments_.data,
                     "The folder of Fashion-MNIST, which is fetched if it is not there");
    Add(&app_, "selftest", SelfTest,
        "Prove Ballast on this machine's GPUs, or with none on its CPU", "selftest")
        ->add_flag("--speed", arguments_.speed, "Time Ballast beside DDP, in place of the checks");
    CLI::App* init = Add(&app_, "init", Init, "Write a job file with comments", "init job.yaml");
    init->add_option("FILE", arguments_.file, "Where (default: job.yaml)");
    CLI::App* schema =
        Add(&app_, "schema", Schema, "Print the JSON Schema of job files, for editors",
            "schema > job.schema.json");
    CLI::App* completion = Add(&app_, "completion", Completion, "Print a shell's completion script",
                               "completion bash >> ~/.bashrc");
    completion->add_option("SHELL", arguments_.shell, "Which")
        ->required()
        ->check(CLI::IsMember({"bash", "zsh", "fish"}));
    for (CLI::App* each : {demo, init, schema, completion})
      each->remove_option(each->get_option("--json"));
  }

  CLI::App& app_;
  Arguments& arguments_;
  Command& chosen_;
};

}  // namespace

Grammar::Grammar() { Declarations(*this).DeclareAll(); }

}  // namespace ballast::cli
