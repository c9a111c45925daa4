import { setTimeout as sleep } from 'node:timers/promises';
import { KeyshardError, messageOf } from '../../errors';
import { OBJECT_MARKER, wrongType } from '../../layout/kinds';
import { KeyNames } from '../../layout/names';
import { exactlyOnce, type Keeping, type Ticket } from '../../layout/once';
import { collectorOf, listerOf } from '../../protocol/collector/collector';
import { deadlineIn, nextLook } from '../../protocol/collector/entries';
import { type Bytes, toBytes } from '../../redis/bytes';
import type { Arg } from '../../redis/command';
import type { Connection } from '../../redis/connection';
import { escapeGlob } from '../../redis/keyspace';
import { leavingNoGarbage } from '../../redis/lua-garbage';
import { neutralize, quoted } from '../../redis/quoting';
import type { Script } from '../../redis/script';
import { isOldForm, Rollout } from '../rollout';
import type { Command } from './commands';
import { objectSubject } from './keeper';
import { COLD, Partition } from './partition';
import { entriesOf, type Form, nameInPart, type Reading, someMembersOf } from './reading';
import * as scripts from './scripts';

/** All objects of one prefix, as one wrapper or migration sees them. */
export interface Family {
  readonly connection: Connection;
  /** The key names that derive from the prefix, with its colon. */
  readonly names: KeyNames;
  readonly partition: Partition;
  /** The form of the last object seen: the best guess for the next. */
  lastForm: Form;
}

/** Whether a key is the family's prefix followed by an id, which is not empty and has no colon. */
export function isObjectOf({ names }: Pick<Family, 'names'>, key: Bytes): boolean {
  const prefix = names.key;
  return key.startsWith(prefix) && key.length > prefix.length && !key.includes(':', prefix.length);
}

export function rolloutOf(family: Family): Rollout {
  const { connection, names } = family;
  const search = {
    glob: `${escapeGlob(names.key)}*` as Bytes,
    includes: (key: Bytes) => isObjectOf(family, key),
  };
  return new Rollout(connection, { name: names.key, structure: 'split object', search });
}

/** One atomic write to an object. */
export interface Change {
  /** The forms that the commands were built for. With any other, the outcome is 'changed'. */
  readonly expects: readonly [Form, Form?];
  readonly commands: readonly Command[];
  /** From an earlier reading. If the object is not exactly as it was then, the outcome is 'changed'. */
  readonly digest?: Bytes;
  /** The object gets its deadline back, although the commands replace its key. */
  readonly keepsTtl?: boolean;
  /** It needs no memory, and so may run on a full server. */
  readonly onlyRemoves?: boolean;
  /** It is the conversion's own write, which does not wait for the hold. */
  readonly passesHold?: boolean;
  /**
   * What the call answers. Redis remembers it, so that a change which has one applies once, however often it is sent.
   */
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
  contents?: unknown[],
  hasOrphans?: number | null,
  isOutOfStep?: number | null,
  digest?: Bytes | null,
  oldForm?: Bytes | null,
];

type WriteReply = [status: Outcome['status'] | 'held', detail?: Bytes, isOutOfStep?: number];

const HOLD_MS = 250;
const HOLD_POLL_MS = 2;

/** Indexes of KEYS in the `write` script. */
const OWN_KEY_INDEX = 1;
const FIRST_PART_INDEX = 3;

/** A form as the scripts spell it. */
function formText(form: Form): Bytes {
  return form instanceof Partition ? form.marker : (form as Bytes);
}

/** The parts that a change needs. A digest covers the stored parts in their order, so those come first. */
function partsOf({ expects: [form], commands }: Change): string[] {
  const stored = form instanceof Partition ? form.parts : [];
  const named = commands.flatMap(({ part }) => part ?? []);
  return [...new Set([...stored, ...named])];
}

/** A change as the arguments of the `write` script, whose keys include these `parts`. */
function argumentsOf(change: Change, parts: string[]): Arg[] {
  const [expected, alsoExpected = expected] = change.expects;
  const args: Arg[] = [
    formText(expected),
    formText(alsoExpected),
    change.digest ?? '',
    change.passesHold ? 1 : 0,
    change.keepsTtl ? 1 : 0,
    toBytes(change.result ?? ''),
  ];
  for (const { part, condition = '', words } of change.commands) {
    const keyIndex = part === undefined ? OWN_KEY_INDEX : FIRST_PART_INDEX + parts.indexOf(part);
    args.push(keyIndex, condition, words.length, ...words);
  }
  return args;
}

/**
 * The keys of one object, in whichever form it is stored. All are in one slot, so each call is atomic.
 * A script must be given its keys, so a read guesses the partition, and is made again if the object has another.
 */
export class StoredObject {
  /** What a read or an increment last found. */
  formSeen: Form | undefined;
  /**
   * A script has found that the collector's index lacks the object's deadline, or that its parts have a TTL from an
   * earlier release. See `bringIntoStep`.
   */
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

  async readAll({ withDigest = false } = {}): Promise<Reading> {
    // To make a digest, the script copies the object several times, which leaves much garbage in Lua's memory.
    const script = withDigest ? leavingNoGarbage(scripts.readAll) : scripts.readAll;
    for (;;) {
      const guess = this.guessPartition();
      const reply = await this.run<ReadReply>(script, guess.parts, [guess.marker, Number(withDigest)]);
      const [formInReply, contents] = reply;
      this.formSeen = this.learnForm(formInReply, guess);
      if (contents) return this.readingFrom(reply, this.formSeen);
    }
  }

  /** As `readAll` with a digest, but of a split object it reads only the form. */
  async readOld(): Promise<Reading> {
    const noMarker = '';
    const withDigest = 1;
    const reply = await this.run<ReadReply>(scripts.readAll, [COLD], [noMarker, withDigest]);
    return this.readingFrom(reply, this.learnForm(reply[0]));
  }

  /** Reads only the parts that hold `fields`. */
  async readSome(fields: readonly string[]): Promise<Reading> {
    const fieldArgs = [fields.length, ...fields.map(nameInPart), ...fields.map(toBytes)];
    for (;;) {
      const guess = this.guessPartition();
      const parts = [...new Set(fields.map((field) => guess.partOf(field)))];
      const reply = await this.run<ReadReply>(
        scripts.readSome,
        [...parts, COLD],
        [guess.marker, ...fieldArgs],
      );
      const [formInReply, contents, hasOrphans, isOutOfStep] = reply;
      const form = this.learnForm(formInReply, guess);
      this.formSeen = form;
      if (!contents) continue;

      this.isOutOfStep ||= Boolean(isOutOfStep);
      const hasNoNote = (index: number): boolean => (contents[index] as unknown[])[0] === null;
      return {
        form,
        members: this.decoding(() => someMembersOf(form, contents, fields)),
        missingParts: form === guess ? parts.filter((_, index) => hasNoNote(index)) : [],
        hasOrphans: Boolean(hasOrphans),
      };
    }
  }

  /** A change with a `result` needs the `ticket` of its call, from `once`. */
  async write(change: Change, ticket?: Ticket): Promise<Outcome> {
    if (!ticket) return this.once((fresh) => this.write(change, fresh), 'nothing');
    const parts = partsOf(change);
    const partKeys = parts.map((part) => this.partKey(part));
    let script = change.onlyRemoves ? scripts.remove : scripts.write;
    if (change.digest) script = leavingNoGarbage(script);
    const outcome = await this.runWrite(script, partKeys, argumentsOf(change, parts), ticket);
    if (outcome.status !== 'missing') return outcome;
    return { status: 'missing', detail: parts[Number(outcome.detail) - FIRST_PART_INDEX] };
  }

  async increment(
    form: Partition | 'hash',
    field: string,
    amount: number,
    floor: number | undefined,
    ticket: Ticket,
  ): Promise<Outcome> {
    const part = form === 'hash' ? undefined : form.partOf(field);
    const hash = part === undefined ? this.key : this.partKey(part);
    const name = part === undefined ? toBytes(field) : nameInPart(field);
    const args: Arg[] = [formText(form), name, amount, floor ?? ''];
    const outcome = await this.runWrite(scripts.increment, [hash], args, ticket);
    if (outcome.status !== 'changed') this.formSeen = form;
    return outcome.status === 'missing' ? { status: 'missing', detail: part } : outcome;
  }

  /** Gives `send` a ticket, by which its scripts count as one call that is applied once, even if ioredis resends it. */
  once<Result>(send: (ticket: Ticket) => Promise<Result>, keeping: Keeping = 'briefly'): Promise<Result> {
    return exactlyOnce(this.family.connection, this.family.names, this.names.slot, keeping, send);
  }

  /** The partition by which the object is stored. Undefined if it is not split. */
  async partition(): Promise<Partition | undefined> {
    return (await this.readMarker())?.partition;
  }

  /**
   * Lists the object in the collector's index. Call this before the write that makes its parts, so that none is left
   * unlisted. That write need not wait for the answer.
   */
  listAsNew(deadline: number | null): Promise<void> {
    const { connection, partition } = this.family;
    return collectorOf(connection).listNew(objectSubject(this.key, partition), deadline);
  }

  async deadline(): Promise<number | null> {
    return deadlineIn(await this.family.connection.call('PEXPIRETIME', this.key));
  }

  /** Tells the collector that the object has been deleted, so that its entry in the index goes soon. */
  noteGone(partition: Partition): Promise<void> {
    return listerOf(this.family.connection).noteGone(objectSubject(this.key, partition));
  }

  /** Negative if the part has no TTL of its own. */
  async ownTimeLeft(part: string): Promise<number> {
    return Number(await this.run(scripts.ownTimeLeft, [part], []));
  }

  /** As PTTL. */
  async timeLeft(): Promise<number> {
    const [form, left, isOutOfStep] = await this.run<[Bytes, number, number?]>(scripts.timeLeft, [COLD], []);
    this.isOutOfStep ||= Boolean(isOutOfStep);
    this.learnForm(form);
    return Number(left);
  }

  /**
   * Lists the object in the collector's index with the deadline that it has now. It also takes the object's TTL off its
   * parts, where an earlier release put it. A part's own TTL stays.
   */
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

  async releaseHold(): Promise<void> {
    await this.family.connection.call('DEL', this.names.companion('hold'));
  }

  /** Removes these parts unless the object is split, and resolves to how many there were. */
  async sweep(parts: readonly string[]): Promise<number> {
    return Number(await this.run(scripts.sweep, parts, []));
  }

  /** Turns a codec's or a parser's complaint into an error that names the object. */
  invalid(action: 'read' | 'write', cause: unknown): KeyshardError {
    const lead = action === 'read' ? `${this.label} cannot be read` : `Nothing was written to ${this.label}`;
    return new KeyshardError('INVALID_VALUE', `${lead}: ${neutralize(messageOf(cause))}.`, { cause });
  }

  private async readMarker(): Promise<{ partition: Partition; deadline: number | null } | undefined> {
    const reply = await this.run<[Bytes, number] | null>(scripts.readMarker, [], []);
    if (!reply) return undefined;
    const [marker, deadline] = reply;
    return { partition: Partition.fromMarker(marker, this.label), deadline: deadlineIn(deadline) };
  }

  private readingFrom(reply: ReadReply, form: Form): Reading {
    const [, contents = [], hasOrphans, isOutOfStep, digest, oldForm] = reply;
    this.isOutOfStep ||= Boolean(isOutOfStep);
    const parts = form instanceof Partition ? form.parts : [];
    const missingParts = parts.filter((_, index) => (contents[index] as Bytes[] | undefined)?.length === 0);
    const entries = this.decoding(() => entriesOf(form, contents));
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

  /** Runs a script that changes the object, and waits for as long as a conversion has the hold. */
  private async runWrite(script: Script, partKeys: Bytes[], args: Arg[], ticket: Ticket): Promise<Outcome> {
    const keys = [this.key, this.names.companion('hold'), ...partKeys, this.partKey(COLD)];
    for (;;) {
      const [status, detail, isOutOfStep] = await ticket<WriteReply>(script, keys, args);
      this.isOutOfStep ||= Boolean(isOutOfStep);
      if (status === 'changed') return { status, form: this.learnForm(detail!) };
      if (status !== 'held') return { status, detail };
      await sleep(HOLD_POLL_MS);
    }
  }

  /** Runs a script whose keys are the object and these parts. */
  private run<Reply>(script: Script, parts: readonly string[], args: Arg[]): Promise<Reply> {
    const keys = [this.key, ...parts.map((part) => this.partKey(part))];
    return this.family.connection.run(script, this.names.slot, keys, args);
  }

  private partKey(part: string): Bytes {
    return this.names.companion(`part.${part}`);
  }

  private guessPartition(): Partition {
    const { lastForm, partition } = this.family;
    return lastForm instanceof Partition ? lastForm : partition;
  }

  /** The form that a script has reported. It becomes the family's guess for the next object. */
  private learnForm(reply: Bytes | number, expected = this.family.partition): Form {
    this.family.lastForm = this.parseForm(String(reply), expected);
    return this.family.lastForm;
  }

  /** A script says 1 for "the marker that you expected". */
  private parseForm(text: string, expected: Partition): Form {
    const { partition } = this.family;
    if (text === '1') return expected;
    if (text === partition.marker) return partition;
    if (text.startsWith(OBJECT_MARKER)) return Partition.fromMarker(text as Bytes, this.label);
    if (isOldForm(text) || text === 'none') return text;
    throw wrongType(this.key, text, 'JSON object or hash', { cause: new Error(`it is a ${text}`) });
  }
}
