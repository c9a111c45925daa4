import { setTimeout as sleep } from 'node:timers/promises';
import { LRUCache } from 'lru-cache';
import { KIND_OF } from '../layout/kinds';
import { KeyNames, parseCompanion } from '../layout/names';
import type { Bytes } from '../redis/bytes';
import { perDatabase } from '../redis/client-state';
import type { Connection } from '../redis/connection';
import { unlessBlocked } from '../redis/failures';
import { fanOutOver } from '../redis/fan-out';
import { KeyspaceWalk } from '../redis/keyspace';
import { primaries } from '../redis/nodes';
import { defineScript } from '../redis/script';
import { joiningRuns } from '../redis/shared-runs';
import { slotOf } from '../redis/slots';

// During a deploy, code that does not use keyshard yet must be able to read what the wrappers create. So a new object
// or string gets the form that keys like it have, until their migration has run. The first client to need that answer
// surveys a sample of those keys, and stores its verdict in Redis for the others.

/** The Redis types that code without keyshard can read. */
export type OldForm = 'string' | 'hash';
/** The form to give a new key. 'new' is split, or chunked. */
export type NewForm = OldForm | 'new';
/**
 * The stored decision on the form of new keys. 'unseen' says that the survey found no key. It counts as 'new' until a
 * wrapper meets a key of an old form.
 */
type Verdict = NewForm | 'unseen';

/** What the survey found at one key. Only a split object has an earlier form. */
type Sampled = [form: NewForm, formBefore?: string];

/** Keys that one piece of code writes, and that therefore all need the same form. */
export interface Siblings {
  /** The verdict is stored beside this name. */
  readonly name: Bytes;
  readonly structure: 'split object' | 'chunked string';
  /** How to find them. Undefined for a key that has no siblings. */
  readonly search?: { readonly glob: Bytes; includes(key: Bytes): boolean };
}

/** Ends the name of the key that has a verdict. */
export const FORM_SUFFIX = 'form';

/** A survey leaves a node after this many pages of SCAN, or once it has enough keys from it. */
const PAGES_PER_NODE = 20;
const ENOUGH_KEYS = 25;
/** The TTL of a verdict, which is renewed while old data is in use. Only a migration's verdict has none. */
const VERDICT_MS = 7 * 24 * 3_600_000;
const REPORT_EVERY_MS = 600_000;
/** How long a client goes on creating the new form without asking. */
const TRUSTED_MS = 500;

/**
 * Tells the form of one key in a sample. An integer is taken for a counter, and only a JSON object for an object.
 * KEYS: 1 the key.  ARGV: 1 'split object' or 'chunked string'.
 * Reply: its form, then a split object's earlier form; or nil if the key holds other data.
 */
const formOf = defineScript(
  'reads',
  KIND_OF,
  `local kind = kindOf(KEYS[1])
local wantsObject = ARGV[1] == 'split object'
if kind == ARGV[1] then return { 'new', wantsObject and redis.call('LINDEX', KEYS[1], 1) } end
if kind == 'hash' and wantsObject then return { kind } end
if kind ~= 'string' then return false end
local start = redis.call('GETRANGE', KEYS[1], 0, 63)
if wantsObject and not string.match(start, '^%s*{') then return false end
if string.match(start, '^%-?%d+$') then return false end
return { kind }`,
);

/**
 * Proposes a verdict. It is stored if there is none yet, or only 'unseen'. If the same verdict is there with a TTL,
 * that TTL is renewed. Any other verdict stays.
 * KEYS: 1 the verdict's key.  ARGV: 1 the verdict, 2 its TTL.  Reply: the verdict that stands.
 */
const propose = defineScript(
  'frees',
  `local stored = redis.call('GET', KEYS[1])
if stored and stored ~= 'unseen' then
  if stored ~= ARGV[1] or redis.call('PTTL', KEYS[1]) < 0 then return stored end
end
redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2])
return ARGV[1]`,
);

/** What one client remembers, by the key of the verdict. */
const memoryOf = perDatabase(() => ({
  createsNew: new LRUCache<Bytes, true>({ max: 1000, ttl: TRUSTED_MS }),
  reports: new LRUCache<Bytes, Promise<unknown>>({ max: 10_000, ttl: REPORT_EVERY_MS }),
}));

const sharedSurveys = joiningRuns<Verdict>();

export function isOldForm(form: unknown): form is OldForm {
  return form === 'string' || form === 'hash';
}

/** The most common form. A tie goes to the one that comes first. */
function commonest<Form>(forms: Form[]): Form | undefined {
  const count = (form: Form): number => forms.filter((other) => other === form).length;
  const mostFirst = [...new Set(forms)].sort((a, b) => count(b) - count(a));
  return mostFirst[0];
}

/** Decides the form of new keys, for one group of siblings. */
export class Rollout {
  /** Where the verdict is stored. */
  private readonly key: Bytes;

  constructor(
    private readonly connection: Connection,
    private readonly siblings: Siblings,
  ) {
    this.key = new KeyNames(siblings.name).companion(FORM_SUFFIX);
  }

  /** Whether this client has just learnt that new keys get the new form. */
  get isKnownToBeOver(): boolean {
    return memoryOf(this.connection).createsNew.has(this.key);
  }

  async formToCreate(): Promise<NewForm> {
    if (this.isKnownToBeOver) return 'new';
    const verdict = (await this.storedVerdict()) ?? (await this.survey([]));
    if (isOldForm(verdict)) return verdict;
    memoryOf(this.connection).createsNew.set(this.key, true);
    return 'new';
  }

  /**
   * Reports that a wrapper has met a key of an old form, since the survey's sample may have missed all such keys. It
   * never rejects.
   */
  reportOldForm(form: OldForm): Promise<unknown> {
    const { reports } = memoryOf(this.connection);
    let report = reports.get(this.key);
    if (!report) {
      report = this.sendReport(form).catch(() => undefined);
      reports.set(this.key, report);
    }
    return report;
  }

  async storedVerdict(): Promise<Verdict | undefined> {
    const verdict = await unlessBlocked(this.connection.call<Verdict | null>('GET', this.key));
    return verdict ?? undefined;
  }

  /** Stores a migration's verdict, which replaces any other and does not expire. */
  async settle(form: NewForm): Promise<void> {
    await this.connection.call('SET', this.key, form as Bytes);
  }

  /** Waits until no client trusts an earlier verdict. Before that, `migrate down` could miss keys of the new form. */
  static untilHeard(): Promise<void> {
    return sleep(TRUSTED_MS);
  }

  /** The old form that most of the siblings have, or had before they were converted. */
  async usualOldForm(): Promise<OldForm | undefined> {
    const sample = await this.sample();
    return commonest(sample.flat().filter(isOldForm));
  }

  private async sendReport(form: OldForm): Promise<void> {
    if (await this.storedVerdict()) await this.propose(form);
    else await this.survey([form]);
    memoryOf(this.connection).createsNew.delete(this.key);
  }

  /**
   * Reaches a verdict from a sample, and from the forms that the caller has `met`. The majority decides, so that one
   * stray key under a prefix that was migrated long ago does not bring the old form back.
   */
  private survey(met: OldForm[]): Promise<Verdict> {
    const name = `${met.join()} ${this.key}` as Bytes;
    return sharedSurveys(this.connection, name, async () => {
      const sample = await this.sample();
      const verdict = commonest([...met, ...sample.map(([form]) => form)]);
      if (verdict) return this.propose(verdict);
      // Storing 'unseen' spares other clients the scan. A key with no siblings needs no scan.
      return this.siblings.search ? this.propose('unseen') : 'unseen';
    });
  }

  private async propose(verdict: Verdict): Promise<Verdict> {
    const args = [verdict as Bytes, VERDICT_MS];
    const proposal = this.connection.run<Verdict>(propose, slotOf(this.key), [this.key], args);
    return (await unlessBlocked(proposal)) ?? verdict;
  }

  private async sample(): Promise<Sampled[]> {
    const { connection, siblings } = this;
    const args = [siblings.structure as Bytes];
    const forms = await fanOutOver(await this.findSomeSiblings(), (key) =>
      unlessBlocked(connection.run<Sampled | null>(formOf, slotOf(key), [key], args)),
    );
    return forms.filter((form) => form !== null && form !== undefined);
  }

  private async findSomeSiblings(): Promise<Bytes[]> {
    const { search } = this.siblings;
    if (!search) return [];
    const walk = new KeyspaceWalk(this.connection, { match: search.glob });
    const keysByNode = await fanOutOver(await primaries(this.connection), async (node) => {
      const pages = walk.pagesOf(node);
      const keys: Bytes[] = [];
      for (let count = 0; count < PAGES_PER_NODE && keys.length < ENOUGH_KEYS; count++) {
        const page = await unlessBlocked(pages.next());
        if (!page || page.done) break;
        keys.push(...page.value.filter((key) => search.includes(key) && !parseCompanion(key)));
      }
      return keys.slice(0, ENOUGH_KEYS);
    });
    return keysByNode.flat();
  }
}
