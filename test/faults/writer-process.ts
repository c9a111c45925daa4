// An application: random calls on shared fields, each recorded with its reply. It serves one run after another.
import './mutations';
import { setTimeout as sleep } from 'node:timers/promises';
import { withSharding } from '../../src';
import { connectTo, type Site } from '../support/deployment';
import { NODE_REDIS, nodeRedisFor } from '../support/node-redis';
import { seeded } from '../support/random';
import { audit, transfer } from './bank';
import { type Call, type KeyEvent, now, type Verb } from './history';
import { KEY_ACTIONS, type KeyAction } from './key-actions';
import { type SubjectName, SUBJECTS } from './subjects';

export interface WriterTask {
  site: Site;
  key: string;
  subject: SubjectName;
  seed: number;
  /** Calls go to f0 and up to here; most of them to the first few. */
  fields: number;
  without: Verb[];
  /** It gives the key a long TTL again and again. */
  renews: boolean;
  /** It runs transactions on the key's bank. */
  banks: boolean;
  /** Its calls on fields go through node-redis. */
  usesNodeRedis: boolean;
}

export interface WriterReport {
  calls: Call[];
  errors: string[];
  /** The sum that each audit of the bank read, and the errors of the bank's transactions. */
  bank: { sums: number[]; errors: string[] };
}

const LANES = 2;
const CONTESTED_FIELDS = 6;
const BANK_REST_MS = 3;
const AT_MOST_ONCE = {
  autoResendUnfulfilledCommands: false,
  commandTimeout: 2000,
  retryDelayOnFailover: 0,
  retryStrategy: () => 20,
};

/** node-redis never sends a command again. By default it waits 5 s before it looks for a node's successor. */
const PROMPT_NODE_REDIS = {
  commandOptions: { timeout: 2000, rejectInFlight: true },
  ofNodes: { socket: { reconnectStrategy: 20 }, commandOptions: { timeout: 2000, rejectInFlight: true } },
  topologyRefreshOnReconnectionAttemptStrategy: 100,
};

const emptyReport = (): WriterReport => ({ calls: [], errors: [], bank: { sums: [], errors: [] } });

let report = emptyReport();
let isStopping = false;
/** How long each lane rests after a call. At 0 it works almost flat out. */
let restMs = 0;
let actOnKey: (action: KeyAction) => Promise<KeyEvent | null>;

async function write(task: WriterTask) {
  const { site, key, subject: name, seed, fields, without, renews, banks, usesNodeRedis } = task;
  const redis = connectTo(site, AT_MOST_ONCE);
  actOnKey = (action) => KEY_ACTIONS[action]((other) => SUBJECTS[name](redis, other), redis, key);
  const nodeRedis =
    usesNodeRedis && (await nodeRedisFor(site, NODE_REDIS.newest, PROMPT_NODE_REDIS).connect());
  const subject = SUBJECTS[name](nodeRedis || redis, key);
  const verbs = (Object.keys(subject.calls) as Verb[]).filter((verb) => !without.includes(verb));
  const random = seeded(seed);

  const attempt = async (field: string, verb: Verb) => {
    const value = verb === 'add' ? 1 : subject.stored(1000 * (1 + random.below(1e6)));
    const call: Call = { field, verb, value, start: now(), end: null };
    try {
      const reply = await subject.calls[verb]!(field, value);
      report.calls.push({ ...call, end: now(), reply: reply === null ? null : Number(reply) });
      return true;
    } catch (error: any) {
      // Any other error promises that nothing was applied, and the checker holds it to that.
      if (error.code === 'OUTCOME_UNKNOWN') report.calls.push(call);
      report.errors.push(`${error.code} ${error.message}`);
      return false;
    }
  };
  const runLane = async () => {
    while (!isStopping) {
      const field = `f${random.below(random.below(2) ? CONTESTED_FIELDS : fields)}`;
      // Each unknown outcome doubles the checker's work, so after a failure a lane only reads until that works.
      for (
        let isUp = await attempt(field, random.pick(verbs));
        !isUp && !isStopping;
        isUp = await attempt(field, 'read')
      )
        await sleep(10);
      // Fields that nobody writes show whether old data is there when it should be, and only then.
      if (random.below(10) === 0) await attempt(`f${fields + random.below(fields)}`, 'read');
      // Now and then further, so that the next renewal cuts the TTL.
      if (renews && random.below(10) === 0)
        await subject.wrapper
          .expire(random.below(30) ? 3600 : 7200)
          .catch((error) => report.errors.push(`${error.code} ${error.message}`));
      if (random.below(4) === 0) await sleep(1);
      if (restMs > 0) await sleep(restMs);
    }
  };
  const runBank = async () => {
    const client = withSharding(redis, { keys: [key] });
    const choices = seeded(seed + 5);
    while (!isStopping) {
      try {
        await transfer(client, key, name, choices);
        report.bank.sums.push(await audit(client, key, name));
      } catch (error: any) {
        report.bank.errors.push(`${error.code} ${error.message}`);
      }
      await sleep(BANK_REST_MS + restMs);
    }
  };
  await Promise.all([...Array.from({ length: LANES }, runLane), banks && runBank()]);
  redis.disconnect();
  if (nodeRedis) await nodeRedis.destroy();
}

let running = Promise.resolve();
process.on('disconnect', () => process.exit());
process.on(
  'message',
  (message: WriterTask | { action: KeyAction } | { restMs: number } | 'count' | 'stop') => {
    if (typeof message === 'object' && 'restMs' in message) {
      restMs = message.restMs;
      return;
    }
    if (typeof message === 'object' && 'action' in message) {
      return void actOnKey(message.action).then(
        (event) => process.send!({ event }),
        (error) => process.send!({ failure: error.stack }),
      );
    }
    if (message === 'count')
      return void process.send!({ calls: report.calls.length, errors: report.errors.length });
    isStopping = message === 'stop';
    if (message === 'stop') return void running.then(() => process.send!(report));
    report = emptyReport();
    running = write(message);
  },
);
