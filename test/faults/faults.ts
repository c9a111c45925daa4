import type { Redis } from 'ioredis';
import { generationsInUse } from '../../src/layout/manifest';
import { runCollector } from '../support/collecting';
import { manifestOf, split } from '../support/data';
import { replicaInSync } from '../support/deployment';
import { HOST, type Server } from '../support/server';
import { beginSlotMigration } from '../support/slots';
import { alongside, until, untilAccepted } from '../support/wait';
import { KEY_ACTIONS, type KeyAction } from './key-actions';
import type { Scene } from './scene';
import { SUBJECTS } from './subjects';

export type Topology = 'standalone' | 'cluster' | 'logged' | 'replicated cluster' | 'sentinel';

export interface Fault {
  on: Topology[];
  /** The errors that the writers may get. Without it, they may get none. */
  errors?: RegExp;
  /** Recent writes may be lost, as in any Redis failover. */
  isFailover?: boolean;
  /** It deletes the key, or lets it expire, so no writer renews its TTL. */
  endsKey?: boolean;
  /** It removes the index and the manifests, by which leftovers are found. */
  isFlush?: boolean;
  /** Strikes while the runner is halted, and sees the runner's job to its end. */
  strike(scene: Scene): Promise<void>;
}

const ANYWHERE: Topology[] = ['standalone', 'cluster'];
const NO_ANSWER = /^(OUTCOME_UNKNOWN|UNAVAILABLE|REDIS_ERROR (LOADING|READONLY|CLUSTERDOWN))/;
const RAW_NOTICED_MS = 2000;
const OVERTAKEN = ['MOVE_IN_PROGRESS', 'MOVE_ABORTED', 'MOVE_REFUSED'];

/** The key ends while the runner is halted. The writers make it again, and it then lives and ends some more. */
function ending(end: (scene: Scene) => Promise<void>, more: Partial<Fault> = {}): Fault {
  return {
    on: ANYWHERE,
    endsKey: true,
    ...more,
    async strike(scene) {
      await end(scene);
      await until(
        'the writers have made the key again',
        () => scene.deployment.redis.exists(scene.task.key),
        3000,
      );
      await scene.traffic();
      await scene.release('KEY_NOT_FOUND', 'MOVE_ABORTED', ...(more.isFlush ? ['MOVE_STOPPED'] : []));
      for (let round = 0; round < 2; round++) {
        await scene.dropLease();
        await split(scene.deployment.redis, scene.task.key, 3, {
          together: scene.task.together,
          oldCopy: scene.task.oldCopy,
        });
        await scene.traffic();
        await scene.act(scene.random.pick(Object.keys(KEY_ACTIONS) as KeyAction[]));
      }
    },
  };
}

function rawEnding(command: (redis: Redis, key: string) => Promise<unknown>) {
  return ending((scene) =>
    scene.strikeRaw(() => command(scene.deployment.redis, scene.task.key), RAW_NOTICED_MS),
  );
}

async function replicaOf(scene: Scene, primary: Server) {
  const ports = await Promise.all(scene.deployment.servers.map((server) => server.info('master_port')));
  return scene.deployment.servers[ports.indexOf(String(primary.port))]!;
}

/** Half the time the replica is cut off first, so that the failover really loses steps of the move. */
async function failOver(scene: Scene) {
  const { deployment, random } = scene;
  const primary = random.pick(await deployment.primaries());
  const replica = await replicaOf(scene, primary);
  const isLossy = random.below(2) === 1;
  if (isLossy) {
    await replica.admin.config('SET', 'masterauth', 'cut off');
    await replica.admin.call('CLIENT', 'KILL', 'TYPE', 'master');
  }
  scene.runner.go();
  if (isLossy) await scene.traffic('calls', 150);
  await primary.crash();
  await until('the replica is promoted', async () => (await replica.info('role')) === 'master', 30_000);
  await replica.admin.config('SET', 'masterauth', '');
  await scene.expect(scene.runner, 'MOVE_STOPPED', 'MOVE_ABORTED', 'MOVE_REFUSED', 'LAYOUT_DAMAGED');
  await untilAccepted('the key is recovered', NO_ANSWER, () => scene.recover());

  // Sentinel saves a server's settings to its file, an earlier run's bad password included.
  await primary.launch(
    deployment.site.kind === 'sentinel'
      ? ['--masterauth', '', '--replicaof', HOST, String(replica.port)]
      : [],
  );
  await replicaInSync(primary);
  await deployment.readyToFailOver();
}

/** No client is running when a raw command lets the key outlive the TTL that keyshard gave it. */
function outliving(command: (redis: Redis, key: string) => Promise<unknown>): Fault {
  return {
    on: ANYWHERE,
    errors: /timed out/,
    async strike(scene) {
      const { deployment, task } = scene;
      await scene.withWritersFrozen(async () => {
        await SUBJECTS[task.subject](deployment.redis, task.key).wrapper.expire(100);
        await command(deployment.redis, task.key);
        await runCollector(deployment.redis, 200_000);
      });
      await scene.release();
    },
  };
}

/** The key expires while no client is running, so that `collect` is the first to find that. */
function collecting(collect: (scene: Scene) => Promise<void>): Fault {
  const expire = async (scene: Scene) => {
    const { redis } = scene.deployment;
    await SUBJECTS[scene.task.subject](redis, scene.task.key).wrapper.expire(100);
    await redis.pexpire(scene.task.key, 1);
    await until('the key has expired', async () => (await redis.exists(scene.task.key)) === 0);
    await collect(scene);
  };
  return ending(
    (scene) => scene.strikeRaw(() => scene.withWritersFrozen(() => expire(scene)), RAW_NOTICED_MS),
    {
      errors: /timed out/,
    },
  );
}

/** Collectors run all through `fault`, each a day further ahead, so that every entry is always due. */
function besideCollectors(fault: Fault): Fault {
  return {
    ...fault,
    strike: (scene) => alongside(fault.strike(scene), 5, () => scene.collectNextDay()),
  };
}

export const FAULTS: Record<string, Fault> = {
  'kill -9 of the runner': {
    on: ANYWHERE,
    async strike(scene) {
      await scene.runner.kill();
      await scene.runAgain();
    },
  },
  'a frozen runner': {
    on: ANYWHERE,
    async strike(scene) {
      scene.runner.freeze();
      await scene.runAgain();
      await scene.laterMoves();
      await scene.release(...OVERTAKEN);
    },
  },
  'a frozen client': {
    on: ANYWHERE,
    errors: /timed out/,
    async strike(scene) {
      scene.writers[0]!.freeze(true);
      await scene.release();
      await scene.laterMoves();
      scene.writers[0]!.freeze(false);
    },
  },
  'two runners': {
    on: ANYWHERE,
    async strike(scene) {
      const rival = scene.startRunner({ trap: scene.task.trap });
      await until('the rival has caught up', () =>
        Promise.race([rival.halted.catch(() => undefined).then(() => true), scene.dropLease()]),
      );
      rival.go();
      await scene.release();
      await scene.expect(rival);
    },
  },
  'an abort that overtakes the runner': {
    on: ANYWHERE,
    errors: /timed out/,
    async strike(scene) {
      if (scene.task.job !== 'split') return scene.release();
      // No client's call may help the abort along before the runner has woken.
      await scene.withWritersFrozen(async () => {
        const trap = { step: scene.task.together ? 'step' : 'sums', passing: 0 } as const;
        const abort = scene.startRunner({ job: 'abort', trap });
        await abort.halted.catch(() => undefined);
        await scene.release(...OVERTAKEN);
        abort.go();
        await scene.expect(abort, 'MOVE_REFUSED');
      });
    },
  },
  'a rival that begins to free the old copy': {
    on: ANYWHERE,
    async strike(scene) {
      const isCopying = (await manifestOf(scene.deployment.redis, scene.task.key)).phase === 'copying';
      if (scene.task.job !== 'split' || !isCopying) return scene.release();
      const trap = { step: scene.task.together ? 'step' : 'free', passing: 1 } as const;
      const rival = scene.startRunner({ oldCopy: 'free', trap });
      await until('the rival has freed some', () =>
        Promise.race([rival.halted.catch(() => undefined).then(() => true), scene.dropLease()]),
      );
      await scene.traffic();
      await scene.release();
      rival.go();
      await scene.expect(rival);
    },
  },
  'connections cut': {
    on: ANYWHERE,
    errors: NO_ANSWER,
    async strike(scene) {
      scene.runner.go();
      for (let cuts = 0; cuts < 3; cuts++) {
        await scene.deployment.onPrimaries((admin) => admin.call('CLIENT', 'KILL', 'TYPE', 'normal'));
        await scene.traffic('calls', 10);
      }
      await scene.release();
    },
  },
  'SCRIPT FLUSH': {
    on: ANYWHERE,
    async strike(scene) {
      scene.runner.go();
      await until('the runner ends', () =>
        scene.deployment.onPrimaries((admin) => admin.script('FLUSH')).then(() => scene.runner.isOver),
      );
      await scene.release();
    },
  },
  'a raw DEL of the key': rawEnding((redis, key) => redis.del(key)),
  'an expiry after a raw PEXPIRE': rawEnding((redis, key) => redis.pexpire(key, 5)),
  'a raw EXPIRE and PERSIST': {
    on: ANYWHERE,
    async strike(scene) {
      const { redis } = scene.deployment;
      await redis.persist(scene.task.key);
      await scene.traffic();
      await redis.expire(scene.task.key, 5000);
      await scene.release();
    },
  },
  'a raw PERSIST with no client running': outliving((redis, key) => redis.persist(key)),
  'a longer raw EXPIRE with no client running': outliving((redis, key) => redis.expire(key, 5000)),
  'a collector killed halfway': collecting((scene) =>
    scene.startCollector().step(10 + scene.random.below(50)),
  ),
  'two collectors at once': collecting(async (scene) => {
    const collectors = [scene.startCollector(), scene.startCollector()];
    while (!collectors.every(({ isDone }) => isDone)) {
      await scene.random.pick(collectors).step(1 + scene.random.below(5), scene.random.below(8));
      // Both go on as if the other's lock had run out.
      await scene.deployment.redis.del(scene.names.companion('upkeep'));
    }
    await Promise.all(collectors.map(({ outcome }) => outcome));
  }),
  'a collector racing a renewal': besideCollectors({
    on: ANYWHERE,
    async strike(scene) {
      const { wrapper } = SUBJECTS[scene.task.subject](scene.deployment.redis, scene.task.key);
      await alongside(scene.release(), 5, () => wrapper.expire(30));
      await wrapper.expire(3600);
    },
  }),
  'a collector racing a re-creation': besideCollectors(ending((scene) => scene.act('shorten'))),
  'a flush': ending(
    (scene) => scene.strikeRaw(() => scene.deployment.onPrimaries((admin) => admin.flushall()), 0),
    {
      // A cluster is flushed node by node.
      errors: /^LAYOUT_DAMAGED/,
      isFlush: true,
    },
  ),
  'a client deletes the key': ending((scene) => scene.act('delete')),
  'a client shortens the TTL': ending((scene) => scene.act('shorten')),
  'a client renames the key': ending((scene) => scene.act('rename')),
  'a client replaces the key': ending((scene) => scene.act('replace')),
  'a restart from AOF': {
    on: ['logged'],
    errors: NO_ANSWER,
    async strike(scene) {
      const [server] = scene.deployment.servers;
      scene.runner.go();
      await server!.crash();
      await server!.launch();
      await scene.release();
    },
  },
  'maxmemory reached': {
    on: ANYWHERE,
    errors: /^REDIS_ERROR OOM/,
    async strike(scene) {
      await scene.deployment.configure('maxmemory', 1);
      scene.runner.go();
      await scene.traffic('errors', 10);
      // An abort or a cleanup has to work while memory is full, unless it must carry freed elements back to a full node.
      if (scene.task.job !== 'split' && !scene.task.oldCopy) await scene.release();
      await scene.deployment.configure('maxmemory', 0);
      await scene.release('MOVE_REFUSED');
      await scene.runAgain();
    },
  },
  'a slot migrating': {
    on: ['cluster'],
    async strike(scene) {
      const { deployment, names, random } = scene;
      const generations = generationsInUse(await manifestOf(deployment.redis, scene.task.key));
      const slot = random.pick([
        names.slot,
        ...generations.map((generation) => names.shard(generation, random.below(generation.shards)).slot),
      ]);
      await deployment.onPrimaries((admin) => admin.config('RESETSTAT'));
      const finish = await beginSlotMigration(deployment, slot, random.pick([0, 0.5, 1]));
      scene.runner.go();
      const wasMet = async () =>
        /errorstat_(TRYAGAIN|ASK):count=\d\d/.test(
          (await deployment.onPrimaries((admin) => admin.info('errorstats'))).join(),
        );
      await until(
        'commands have met the migrating slot',
        async () => scene.runner.isOver || (await wasMet()),
      );
      await finish();
      await scene.release('MOVE_REFUSED');
      await scene.runAgain();
    },
  },
  'a primary killed, on a cluster': {
    on: ['replicated cluster'],
    errors: /./,
    isFailover: true,
    strike: failOver,
  },
  'a primary killed, under Sentinel': { on: ['sentinel'], errors: /./, isFailover: true, strike: failOver },
};
