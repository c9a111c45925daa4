import { setTimeout as sleep } from 'node:timers/promises';
import { KeyshardError, messageOf } from '../../errors';
import { OBJECT_MARKER, wrongType } from '../../layout/kinds';
import { KeyNames } from '../../layout/names';
import { exactlyOnce, type Keeping, type Ticket } from '../../layout/once';
import { collectorOf, listerOf } from '../../protocol/collector/collector';
import { deadlineIn, nextLook } from '../../protocol/collector/entries';
import { type Bytes, toBytes } from '../../redis/bytes';
import type { Arg, Keyword } from '../../redis/command';
import type { Connection } from '../../redis/connection';
import { escapeGlob } from '../../redis/keyspace';
import { leavingNoGarbage } from '../../redis/lua-garbage';
import { neutralize, quoted } from '../../redis/quoting';
import type { Script } from '../../redis/script';
import { Rollout } from '../rollout';
import { objectSubject } from './keeper';
import { COLD, Partition } from './partition';
import { entriesOf, type Form, nameInPart, type OldForm, type Reading, someMembersOf } from './reading';
import * as scripts from './scripts';

/** All objects of one prefix, as one wrapper or migration sees them. */
export interface Family {
  readonly connection: Connection;
  readonly names: KeyNames;
  readonly partition: Partition;
  /** The form of the last object seen: the best guess for the next. */
  lastForm: Form;
}

export function isObjectOf({ names }: Pick<Family, 'names'>, key: Bytes): boolean {
  return key.startsWith(names.key) && key.length > names.key.length && !key.includes(':', names.key.length);
}

export function rolloutOf(family: Family): Rollout {
  const { connection, names } = family;
  const search = {
    glob: `${escapeGlob(names.key)}*` as Bytes,
    includes: (key: Bytes) => isObjectOf(family, key),
  };
  return new Rollout(connection, { name: names.key, structure: 'split object', search });
}

export interface Command {
  /** Undefined for the object's own key. */
  readonly part?: string;
  readonly condition?: 'REQUIRED' | 'IF MISSING';
  readonly words: readonly [Keyword, ...Arg[]];
}

export interface Change {
  readonly expects: readonly Form[];
  readonly commands: readonly Command[];
  readonly digest?: Bytes;
  readonly keepsTtl?: boolean;
  readonly onlyRemoves?: boolean;
  readonly passesHold?: boolean;
  /** Makes the change apply once, however often it is sent. */
  readonly result?: string;
}

/** `detail` is the result, a missing part's name or a present value. `form` comes with 'changed'. */
export interface Outcome {
  readonly status: 'done' | 'changed' | 'missing' | 'not a number' | 'too large' | 'below';
  readonly detail?: string;
  readonly form?: Form;
}

type ReadReply = [
  form: Bytes | number,
  found?: unknown[],
  hasOrphans?: number | null,
  isOutOfStep?: number | null,
  digest?: Bytes | null,
  oldForm?: Bytes | null,
];

const HOLD_MS = 250;
const HOLD_POLL_MS = 2;

function wire(form: Form): Bytes {
  return form instanceof Partition ? form.marker : (form as Bytes);
}

/** The keys of one object, in whichever form it is stored. All are in one slot, so each call is atomic. */
export class StoredObject {
  /** What a read or an increment last found. */
  formSeen: Form | undefined;
  /** The index lacks its deadline, or its parts have a TTL from an earlier release. See `bringIntoStep`. */
  isOutOfStep = false;
  private readonly names: KeyNames;

  constructor(
    readonly family: Family,
    readonly key: Bytes,
  ) {
    this.names = new KeyNames(key);
  }

  get label(): string {
    return quoted(this.key);
  }

  async readAll(withDigest = false): Promise<Reading> {
    // A digest takes several copies of the object.
    const script = withDigest ? leavingNoGarbage(scripts.readAll) : scripts.readAll;
    for (let partition = this.guess(); ; partition = this.guess()) {
      const reply = await this.run<ReadReply>(script, partition.parts, [
        partition.marker,
        Number(withDigest),
      ]);
      const form = (this.formSeen = this.learn(reply[0], partition));
      if (reply[1]) return this.foundIn(reply, form);
    }
  }

  /** As `readAll` with a digest, but of a split object it reads only the form. */
  async readOld(): Promise<Reading> {
    const reply = await this.run<ReadReply>(scripts.readAll, [COLD], ['', 1]);
    return this.foundIn(reply, this.learn(reply[0], this.family.partition));
  }

  /** Reads only the parts that hold `fields`. */
  async readSome(fields: readonly string[]): Promise<Reading> {
    const names = [fields.length, ...fields.map(nameInPart), ...fields.map(toBytes)];
    for (let partition = this.guess(); ; partition = this.guess()) {
      const parts = [...new Set(fields.map((field) => partition.partOf(field)))];
      const [wireForm, found, hasOrphans, isOutOfStep] = await this.run<ReadReply>(
        scripts.readSome,
        [...parts, COLD],
        [partition.marker, ...names],
      );
      const form = (this.formSeen = this.learn(wireForm, partition));
      if (!found) continue;
      this.isOutOfStep ||= Boolean(isOutOfStep);
      const missingParts =
        form === partition ? parts.filter((_, index) => (found[index] as Bytes[])[0] === null) : [];
      return {
        form,
        members: this.decoding(() => someMembersOf(form, found, fields)),
        missingParts,
        hasOrphans: Boolean(hasOrphans),
      };
    }
  }

  async write(change: Change, ticket?: Ticket): Promise<Outcome> {
    if (!ticket) return this.once((fresh) => this.write(change, fresh), 'nothing');
    const [first, second = first] = change.expects as [Form, Form?];
    // A digest covers the parts in their stored order, so those come first.
    const stored = first instanceof Partition ? first.parts : [];
    const parts = [...new Set([...stored, ...change.commands.flatMap(({ part }) => part ?? [])])];
    const args: Arg[] = [
      wire(first),
      wire(second),
      change.digest ?? '',
      Number(!!change.passesHold),
      Number(!!change.keepsTtl),
      toBytes(change.result ?? ''),
    ];
    for (const { part, condition = '', words } of change.commands) {
      args.push(part === undefined ? 1 : parts.indexOf(part) + 3, condition, words.length, ...words);
    }
    const script = change.onlyRemoves ? scripts.remove : scripts.write;
    const outcome = await this.change(
      change.digest ? leavingNoGarbage(script) : script,
      parts.map((part) => this.partKey(part)),
      args,
      ticket,
    );
    return outcome.status === 'missing'
      ? { status: 'missing', detail: parts[Number(outcome.detail) - 3] }
      : outcome;
  }

  async increment(
    form: Partition | 'hash',
    field: string,
    amount: number,
    floor: number | undefined,
    ticket: Ticket,
  ): Promise<Outcome> {
    const part = form === 'hash' ? undefined : form.partOf(field);
    const [holder, name] =
      part === undefined ? [this.key, toBytes(field)] : [this.partKey(part), nameInPart(field)];
    const outcome = await this.change(
      scripts.increment,
      [holder],
      [wire(form), name, amount, floor ?? ''],
      ticket,
    );
    if (outcome.status !== 'changed') this.formSeen = form;
    return outcome.status === 'missing' ? { status: 'missing', detail: part } : outcome;
  }

  once<Result>(send: (ticket: Ticket) => Promise<Result>, keeping: Keeping = 'briefly'): Promise<Result> {
    return exactlyOnce(this.family.connection, this.family.names, this.names.slot, keeping, send);
  }

  /** The parts that it has, if it is split. */
  async partition(): Promise<Partition | undefined> {
    return (await this.readMarker())?.partition;
  }

  /** Lists it in the index. That must be sent before the write that makes its parts, and need not be answered first. */
  listAsNew(deadline: number | null): Promise<void> {
    const { connection, partition } = this.family;
    return collectorOf(connection).listNew(objectSubject(this.key, partition), deadline);
  }

  async deadline(): Promise<number | null> {
    return deadlineIn(await this.family.connection.call('PEXPIRETIME', this.key));
  }

  noteGone(partition: Partition): Promise<void> {
    return listerOf(this.family.connection).noteGone(objectSubject(this.key, partition));
  }

  async ownTimeLeft(part: string): Promise<number> {
    return Number(await this.run(scripts.ownTimeLeft, [part], []));
  }

  /** As PTTL. */
  async timeLeft(): Promise<number> {
    const [form, left, isOutOfStep] = await this.run<[Bytes, number, number?]>(scripts.timeLeft, [COLD], []);
    this.isOutOfStep ||= Boolean(isOutOfStep);
    this.learn(form, this.family.partition);
    return Number(left);
  }

  /** Lists it with the deadline that it has now, and leaves its parts no TTL but their own. */
  async bringIntoStep(ttlOf: (part: string) => number | undefined): Promise<void> {
    const found = await this.readMarker();
    if (!found) return;
    const { partition, deadline } = found;
    const collector = collectorOf(this.family.connection);
    await collector.lister.list(objectSubject(this.key, partition), nextLook(deadline, collector.now), true);
    const haveOwnTtls = partition.parts.map((part) => Number(ttlOf(part) !== undefined));
    await this.run(scripts.bringIntoStep, partition.parts, [deadline ?? -1, ...haveOwnTtls]);
  }

  /** Makes wrappers' writes wait for a moment, so that a conversion cannot lose the race for ever. */
  async hold(): Promise<void> {
    await this.family.connection.call('SET', this.names.companion('hold'), '', 'PX', HOLD_MS);
  }

  async release(): Promise<void> {
    await this.family.connection.call('DEL', this.names.companion('hold'));
  }

  async sweep(parts: readonly string[]): Promise<number> {
    return Number(await this.run(scripts.sweep, parts, []));
  }

  /** Turns a codec's or a parser's complaint into an error that names the object. */
  invalid(action: 'read' | 'write', cause: unknown): KeyshardError {
    const lead = action === 'read' ? `${this.label} cannot be read` : `Nothing was written to ${this.label}`;
    return new KeyshardError('INVALID_VALUE', `${lead}: ${neutralize(messageOf(cause))}.`, { cause });
  }

  private async readMarker(): Promise<{ partition: Partition; deadline: number | null } | undefined> {
    const reply = await this.run<[Bytes, number] | null>(scripts.marker, [], []);
    return reply
      ? { partition: Partition.fromMarker(reply[0], this.label), deadline: deadlineIn(reply[1]) }
      : undefined;
  }

  private foundIn([, found = [], hasOrphans, isOutOfStep, digest, oldForm]: ReadReply, form: Form): Reading {
    this.isOutOfStep ||= Boolean(isOutOfStep);
    const missingParts =
      form instanceof Partition
        ? form.parts.filter((_, index) => (found[index] as Bytes[] | undefined)?.length === 0)
        : [];
    const entries = this.decoding(() => entriesOf(form, found));
    const members = new Map(entries);
    return {
      form,
      members,
      missingParts,
      hasOrphans: Boolean(hasOrphans),
      digest: digest ?? undefined,
      oldForm: oldForm ?? undefined,
      hasFieldTtls: digest?.startsWith(scripts.FIELD_TTLS),
      hasRepeats: members.size < entries.length,
    };
  }

  private decoding<Result>(decode: () => Result): Result {
    try {
      return decode();
    } catch (error) {
      throw this.invalid('read', error);
    }
  }

  private async change(script: Script, partKeys: Bytes[], args: Arg[], ticket: Ticket): Promise<Outcome> {
    const keys = [this.key, this.names.companion('hold'), ...partKeys, this.partKey(COLD)];
    for (;;) {
      const [status, detail, isOutOfStep] = await ticket<[Outcome['status'] | 'held', Bytes?, number?]>(
        script,
        keys,
        args,
      );
      this.isOutOfStep ||= Boolean(isOutOfStep);
      if (status === 'changed') return { status, form: this.learn(detail!, this.family.partition) };
      if (status !== 'held') return { status, detail };
      await sleep(HOLD_POLL_MS);
    }
  }

  private run<Reply>(script: Script, parts: readonly string[], args: Arg[]): Promise<Reply> {
    return this.family.connection.run(
      script,
      this.names.slot,
      [this.key, ...parts.map((part) => this.partKey(part))],
      args,
    );
  }

  private partKey(part: string): Bytes {
    return this.names.companion(`part.${part}`);
  }

  private guess(): Partition {
    const { lastForm, partition } = this.family;
    return lastForm instanceof Partition ? lastForm : partition;
  }

  /** A script says 1 for "the marker that you expected". */
  private learn(reply: Bytes | number, expected: Partition): Form {
    const { family } = this;
    const form = String(reply) as Bytes;
    if (form === '1') return (family.lastForm = expected);
    if (form.startsWith(OBJECT_MARKER)) {
      return (family.lastForm =
        form === family.partition.marker ? family.partition : Partition.fromMarker(form, this.label));
    }
    if (form === 'string' || form === 'hash' || form === 'none') {
      return (family.lastForm = form as OldForm | 'none');
    }
    throw wrongType(this.key, form, 'JSON object or hash', { cause: new Error(`it is a ${form}`) });
  }
}
