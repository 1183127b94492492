// A flag or a wrapper that guard does not know hides neither the verb nor the target.
import { test } from "node:test";
import { makeWorld } from "../support/loss.mjs";
import { assertOutcomes, lines } from "../support/outcomes.mjs";

const world = makeWorld();

function worldWithRules(...rules) {
  const place = makeWorld();
  place.write("../.guard/rules.json", { rules });
  return place;
}

test("an unknown flag before the verb may take a value", () =>
  assertOutcomes(world, {
    asked: lines`
      kubectl -v 6 delete ns shop
      kubectl --request-timeout 5s --cache-dir cache delete namespace shop
      kubectl --made-up-flag value delete pvc data
      kubectl --made-up-switch delete pvc data
      kubectl delete --made-up-flag 30 namespace shop
      docker -c prod volume rm pgdata
      docker --tlscacert ca.pem volume prune -af
      podman --root store volume rm pgdata
      docker compose --progress plain down -v
      helm --burst-limit 200 uninstall shop
      aws --cli-read-timeout 5 s3 rb s3://shop --force
      aws --ca-bundle ca.pem rds delete-db-instance --db-instance-identifier shop
      gcloud --verbosity debug sql instances delete shop
      pulumi --color never destroy --yes
      redis-cli --made-up-flag 3 flushall`,
    passes: lines`
      kubectl -v 6 get ns
      kubectl --made-up-flag value describe namespace delete-me
      docker -c prod volume ls
      helm --burst-limit 200 list
      aws --cli-read-timeout 5 s3 ls s3://shop
      pulumi --color never preview`,
  }));

test("the value of an unknown flag is not taken for the target", () =>
  assertOutcomes(world, {
    blocked: lines`
      rsync -a --delete docs/ notes/ --timeout 60
      rsync -a --delete docs/ ~/Documents/ --bwlimit 500
      rsync -a --delete docs/ data/ --made-up-flag value
      rsync --made-up-flag value -a --delete docs/ notes/
      rsync -a --delete docs/ notes/ --made-up-switch
      git --made-up-switch reset --hard
      git --attr-source HEAD clean -fd
      timeout --made-up-flag 3 10 rm -rf notes
      sudo --made-up-flag value rm -rf notes`,
    saved: lines`
      cp README.md draft.txt --suffix .old
      install README.md draft.txt --mode 644`,
    passes: lines`
      rsync -a --delete docs/ dist/ --timeout 60
      rsync -a --delete docs/ notes/ --timeout 60 --dry-run`,
  }));

test("an abbreviated option is the option", () =>
  assertOutcomes(world, {
    blocked: lines`
      git reset --har
      git reset --ha HEAD
      git clean --forc -d
      git checkout --forc main
      git switch --discard main
      git push --mirr origin
      git push origin --delet main
      git push --force-with origin main
      rm --recur --forc notes
      rm --r notes`,
    saved: lines`
      git branch --delet --forc wip
      sed --in-pl s/a/b/ draft.txt`,
    passes: lines`
      git clean --dry -fd
      git reset --sof HEAD
      git push --dry-r --force origin main`,
  }));

test("an unknown program in front of a harmful command may be a wrapper", () =>
  assertOutcomes(world, {
    asked: lines`
      aws-vault exec prod -- terraform destroy
      with-credentials terraform destroy -auto-approve
      chamber exec shop -- dropdb shop
      made-up-runner --profile prod kubectl delete namespace shop
      retry -t 3 docker volume rm pgdata`,
    blocked: lines`
      made-up-runner rm -rf ~/Documents
      proxychains4 -q git push --force origin main
      made-up-runner -- sh -c 'rm -rf ~/Documents'`,
    passes: lines`
      echo terraform destroy
      man terraform destroy
      which dropdb kubectl
      grep -r terraform destroy docs
      git commit -m 'terraform destroy'
      made-up-runner terraform plan
      made-up-runner rm -rf dist`,
  }));

test("only the very thing that the same command made may be removed unasked", () =>
  assertOutcomes(world, {
    asked: lines`
      createdb shop && dropdb -h prod shop
      createdb -h localhost shop && dropdb -h db.example.com shop
      createdb -p 5433 shop && dropdb shop
      createdb shop && PGHOST=prod dropdb shop
      createdb shop && ssh prod dropdb shop
      createdb shop || dropdb shop
      createdb shop_test && dropdb shop
      docker volume create cache && docker -c prod volume rm cache
      kubectl create namespace shop && kubectl --context prod delete namespace shop
      kubectl create configmap shop && kubectl delete namespace shop
      kind create cluster --name shop && dropdb shop`,
    passes: lines`
      createdb scratch && dropdb scratch
      createdb -h localhost scratch && npm test && dropdb -h localhost scratch
      kubectl create namespace trial && kubectl delete namespace trial`,
  }));

test("a rule's context is looked for in scripts too", () => {
  const place = worldWithRules({
    name: "no-production-seed",
    run: "seed",
    context: "STAGE=production",
    severity: "critical",
  });
  place.write("seed-production.sh", "export STAGE=production\nseed --all\n");
  place.write("seed-local.sh", "export STAGE=local\nseed --all\n");
  place.write("package.json", { scripts: { seed: "STAGE=production seed" } });
  place.write("Makefile", "seed:\n\tSTAGE=production seed\n");
  assertOutcomes(place, {
    blocked: lines`
      STAGE=production seed
      sh seed-production.sh
      . ./seed-production.sh
      npm run seed
      make seed`,
    passes: ["seed", "sh seed-local.sh"],
  });
});

test("a user's text rule on a wrapper sees the wrapped command", () =>
  assertOutcomes(
    worldWithRules(
      { name: "no-root-installs", run: "sudo", text: "apt(-get)? install", severity: "critical" },
      { name: "no-remote-restarts", run: "ssh", text: "systemctl restart", severity: "ask" },
    ),
    {
      blocked: lines`
        sudo apt install jq
        sudo -E apt-get install -y jq
        sudo sh -c 'apt install jq'`,
      asked: lines`
        ssh web1 systemctl restart nginx
        ssh -p 2222 web1 'cd /srv && systemctl restart shop'
        echo 'systemctl restart shop' | ssh web1`,
      passes: ["sudo apt update", "apt install jq", "ssh web1 systemctl status nginx"],
    },
  ));

test("--dry-run does not switch off a user's rule, unless the rule says so", () =>
  assertOutcomes(
    worldWithRules(
      { name: "no-shipping", run: "ship", severity: "critical" },
      { name: "no-release", run: "release", without: "--dry-run", severity: "critical" },
    ),
    {
      blocked: ["ship --dry-run", "ship prod --dry-run=false", "ship --dryrun", "release"],
      passes: ["release --dry-run"],
    },
  ));

test("a dry run that is switched off, or that the program lacks, is no dry run", () =>
  assertOutcomes(world, {
    stopped: lines`
      kubectl delete namespace shop --dry-run=none
      helm uninstall shop --dry-run=false
      rm -rf -- notes --dry-run
      git clean -n --no-dry-run -fd
      sh -c 'rm -rf notes' --dry-run`,
    passes: ["kubectl delete namespace shop --dry-run=client", "helm uninstall shop --dry-run"],
  }));
