import { KeyshardError } from '../../errors';
import type { Ticket } from '../../layout/once';
import { collectorOf } from '../../protocol/collector/collector';
import type { NewForm, Rollout } from '../rollout';
import {
  type Command,
  createMarker,
  createPart,
  pairsInPart,
  type PartTtls,
  removeObject,
  removeParts,
  setExpiry,
  setFields,
  storeOld,
  storeSplit,
} from './commands';
import { type Increment, incrementMember, refusedIncrement } from './increments';
import type { HashFields, Members } from './members';
import { Partition } from './partition';
import type { Form } from './reading';
import type { Change, Outcome, StoredObject } from './stored-object';

/** What a SplitObject's options say about writing. */
export interface WriteRules {
  /** The form of a new object. Undefined leaves it to `rollout`. */
  readonly createAs: NewForm | undefined;
  readonly rollout: Rollout;
  readonly ttlOf: PartTtls;
  readonly defaults: Members;
  readonly hashFields: HashFields;
}

/**
 * Changes one object, in whichever form it turns out to have. An old form stays an old form.
 * Each write is built for a guess at the form, and built again if Redis reports another.
 */
export class ObjectWriter {
  constructor(
    private readonly object: StoredObject,
    private readonly rules: WriteRules,
  ) {}

  async set(members: Members, ttlMs: number | undefined): Promise<void> {
    const { object, rules } = this;
    await this.untilApplied(async (form) => {
      let target: NewForm | 'none' = form instanceof Partition ? 'new' : form;
      if (target === 'none') target = rules.createAs ?? (await rules.rollout.formToCreate());
      if (target === 'new') return this.setSplit(form, members, ttlMs);
      const oldForm = target;
      return this.writeOld(form, async () => {
        const storing = await storeOld(oldForm, members, rules.hashFields);
        return [...removeObject(form, object.family.partition), ...storing, setExpiry(ttlMs)];
      });
    });
  }

  async update(patch: Members): Promise<void> {
    const { object, rules } = this;
    const outcome = await this.untilApplied((form) => {
      if (form instanceof Partition) {
        return object.write({ expects: [form], commands: this.patchParts(form, patch) });
      }
      if (form === 'hash') {
        return this.writeOld(form, async () => setFields(undefined, await rules.hashFields.toHash(patch)));
      }
      return this.rewriteJson((members) => {
        for (const [field, json] of patch) members.set(field, json);
        return { status: 'done' };
      });
    });
    if (outcome.status !== 'done') throw notFound(object, outcome.detail);
  }

  /** Resolves to the new value. */
  async increment(increment: Increment): Promise<number> {
    const { object } = this;
    const attempt = (form: Form, ticket: Ticket): Promise<Outcome> => {
      if (form === 'string' || form === 'none') {
        return this.rewriteJson((members) => incrementMember(members, increment), ticket);
      }
      return object.increment(form, increment.field, increment.amount, increment.floor, ticket);
    };
    const outcome = await object.once((ticket) => this.untilApplied((form) => attempt(form, ticket)));
    if (outcome.status === 'done') return Number(outcome.detail);
    if (outcome.status === 'missing') throw notFound(object, outcome.detail);
    throw refusedIncrement(object, increment, outcome);
  }

  /** Sets the object's TTL, or removes it. Resolves to whether there was an object. */
  async expire(ttlMs: number | undefined): Promise<boolean> {
    const form = await this.writeWithoutGrowing(() => [setExpiry(ttlMs)]);
    return form !== 'none';
  }

  /** Resolves to whether there was an object. */
  async delete(): Promise<boolean> {
    const { object } = this;
    const deleted = await this.writeWithoutGrowing((form) => removeObject(form, object.family.partition));
    if (deleted instanceof Partition) await object.noteGone(deleted);
    return deleted !== 'none';
  }

  /** Makes the attempt with the family's guess, and then with each form that Redis reports instead. */
  private async untilApplied(attempt: (form: Form) => Promise<Outcome>): Promise<Outcome> {
    let form = this.object.family.lastForm;
    for (;;) {
      const outcome = await attempt(form);
      if (outcome.status !== 'changed') return outcome;
      form = outcome.form!;
    }
  }

  /** Runs commands that need no memory, and so work on a full server. Resolves to the form that the object had. */
  private async writeWithoutGrowing(commandsFor: (form: Form) => Command[]): Promise<Form> {
    let lastTried: Form = 'none';
    await this.untilApplied((form) => {
      lastTried = form;
      return this.object.write({ expects: [form], commands: commandsFor(form), onlyRemoves: true });
    });
    return lastTried;
  }

  /**
   * Stores the object as a split one. If the list at its own key exists, only the marker in it is replaced, since the
   * list also records the old form.
   */
  private async setSplit(form: Form, members: Members, ttlMs: number | undefined): Promise<Outcome> {
    const { object } = this;
    const { connection, partition } = object.family;
    const commands: Command[] = [
      ...removeParts(form, partition),
      createMarker(partition, '', 'IF MISSING'),
      { words: ['LSET', 0, partition.marker] },
      ...storeSplit(partition, members, this.rules.ttlOf),
      setExpiry(ttlMs),
    ];
    const change: Change = { expects: this.formsToSetSplit(form), commands };
    const deadline = ttlMs === undefined ? null : collectorOf(connection).now + ttlMs;
    const [, outcome] = await Promise.all([object.listAsNew(deadline), object.write(change)]);
    return outcome;
  }

  /**
   * The forms that `setSplit` accepts. The same commands create a split object and replace one, so a wrong guess
   * between absent and split need not cost a retry.
   */
  private formsToSetSplit(guess: Form): Change['expects'] {
    if (guess === 'none') return [this.object.family.partition, 'none'];
    const { createAs, rollout } = this.rules;
    const createsSplit = createAs ? createAs === 'new' : rollout.isKnownToBeOver;
    return createsSplit ? [guess, 'none'] : [guess];
  }

  /**
   * Writes to an old form. `build` rejects for a value that this form cannot hold. But the form is only a guess, so a
   * write with no commands first confirms it, and only then is the value an error.
   */
  private async writeOld(form: Form, build: () => Promise<Command[]>): Promise<Outcome> {
    const { object } = this;
    let commands: Command[];
    try {
      commands = await build();
    } catch (misfit) {
      const outcome = await object.write({ expects: [form], commands: [] });
      if (outcome.status === 'done') throw object.invalid('write', misfit);
      return outcome;
    }
    return object.write({ expects: [form], commands });
  }

  /**
   * The commands that apply a patch to a split object. A part that has expired is made again only if the patch and the
   * defaults have all its fields. Otherwise the write requires that part to exist.
   */
  private patchParts(partition: Partition, patch: Members): Command[] {
    const { defaults, ttlOf } = this.rules;
    return partition.parts.flatMap((part) => {
      const pairs = pairsInPart(partition, part, patch);
      if (pairs.length === 0) return [];
      const canRebuild = partition.fieldsOf(part)?.every((field) => patch.has(field) || defaults.has(field));
      if (!canRebuild) return setFields(part, pairs, 'REQUIRED');
      const defaultPairs = pairsInPart(partition, part, defaults);
      return [...createPart(part, defaultPairs, ttlOf(part), 'IF MISSING'), ...setFields(part, pairs)];
    });
  }

  /**
   * Reads an old JSON string, lets `edit` change its members, and writes it back unless it has changed meanwhile.
   * Members that `edit` leaves alone keep their exact text.
   */
  private async rewriteJson(edit: (members: Members) => Outcome, ticket?: Ticket): Promise<Outcome> {
    const { object, rules } = this;
    const { form, members, digest } = await object.readOld();
    if (form === 'none') return { status: 'missing' };
    if (form !== 'string') return { status: 'changed', form };
    const edited = edit(members);
    if (edited.status !== 'done') return edited;
    const commands = await storeOld(form, members, rules.hashFields);
    return object.write({ expects: [form], digest, keepsTtl: true, result: edited.detail, commands }, ticket);
  }
}

export function notFound(object: StoredObject, part?: string): KeyshardError {
  const subject =
    part === undefined ? `${object.label} does not exist` : `The ${part} part of ${object.label} is gone`;
  return new KeyshardError(
    'KEY_NOT_FOUND',
    `${subject}, so nothing was changed. Store the whole object with set().`,
  );
}
