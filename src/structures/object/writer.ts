import { KeyshardError } from '../../errors';
import type { Ticket } from '../../layout/once';
import { collectorOf } from '../../protocol/collector/collector';
import type { NewForm, Rollout } from '../rollout';
import {
  createMarker,
  createPart,
  pairsInPart,
  type PartTtls,
  removeObject,
  setFields,
  storeOld,
  storeSplit,
} from './commands';
import type { HashFields, Members } from './members';
import { Partition } from './partition';
import type { Form } from './reading';
import type { Change, Command, Outcome, StoredObject } from './stored-object';

export interface WriteRules {
  /** Undefined leaves it to `rollout`. */
  readonly createAs: NewForm | undefined;
  readonly rollout: Rollout;
  readonly ttlOf: PartTtls;
  readonly defaults: Members;
  readonly hashFields: HashFields;
}

const NOT_FOUND: Outcome = { status: 'missing' };

function expiryOf(ttlMs: number | undefined): Command {
  return { words: ttlMs === undefined ? ['PERSIST'] : ['PEXPIRE', ttlMs] };
}

/** Changes one object, in whichever form it turns out to have. An old form stays an old form. */
export class ObjectWriter {
  constructor(
    private readonly object: StoredObject,
    private readonly rules: WriteRules,
  ) {}

  async set(members: Members, ttlMs: number | undefined): Promise<void> {
    const { object, rules } = this;
    const { partition } = object.family;
    const expiry = expiryOf(ttlMs);
    await this.untilApplied(async (form) => {
      const target =
        form === 'none'
          ? (rules.createAs ?? (await rules.rollout.formToCreate()))
          : form instanceof Partition
            ? 'new'
            : form;
      const [removeKey, ...removeParts] = removeObject(form, partition) as [Command, ...Command[]];
      if (target !== 'new') {
        return this.writeOld(form, async () => [
          removeKey,
          ...removeParts,
          ...(await storeOld(target, members, rules.hashFields)),
          expiry,
        ]);
      }
      const marker: Command[] = [
        createMarker(partition, '', 'IF MISSING'),
        { words: ['LSET', 0, partition.marker] },
      ];
      const createsSplit = rules.createAs ? rules.createAs === 'new' : rules.rollout.isKnownToBeOver;
      const expects = form === 'none' ? [partition, form] : createsSplit ? [form, 'none' as const] : [form];
      const commands = [...removeParts, ...marker, ...storeSplit(partition, members, rules.ttlOf), expiry];
      const deadline = ttlMs === undefined ? null : collectorOf(object.family.connection).now + ttlMs;
      const [, outcome] = await Promise.all([
        object.listAsNew(deadline),
        object.write({ expects, commands }),
      ]);
      return outcome;
    });
  }

  async update(patch: Members): Promise<void> {
    const outcome = await this.untilApplied((form) => {
      if (form instanceof Partition) {
        return this.object.write({ expects: [form], commands: this.patchParts(form, patch) });
      }
      if (form === 'hash') {
        return this.writeOld(form, async () =>
          setFields(undefined, await this.rules.hashFields.toHash(patch)),
        );
      }
      return this.rewriteJson((members) => void patch.forEach((json, field) => members.set(field, json)));
    });
    if (outcome.status !== 'done') throw notFound(this.object, outcome.detail);
  }

  async increment(field: string, amount: number, floor: number | undefined): Promise<number> {
    const { object } = this;
    const inJson = (members: Members): Outcome => {
      const before = JSON.parse(members.get(field) ?? '0') as unknown;
      if (typeof before !== 'number') return { status: 'not a number' };
      const after = before + amount;
      if (Math.max(Math.abs(before), Math.abs(after)) > Number.MAX_SAFE_INTEGER) {
        return { status: 'too large' };
      }
      if (floor !== undefined && amount < 0 && after < floor) {
        return { status: 'below', detail: String(before) };
      }
      members.set(field, String(after));
      return { status: 'done', detail: String(after) };
    };
    const outcome = await object.once((ticket) =>
      this.untilApplied((form) =>
        form === 'string' || form === 'none'
          ? this.rewriteJson(inJson, ticket)
          : object.increment(form, field, amount, floor, ticket),
      ),
    );

    const name = JSON.stringify(field);
    if (outcome.status === 'done') return Number(outcome.detail);
    if (outcome.status === 'missing') throw notFound(this.object, outcome.detail);
    if (outcome.status === 'below') {
      throw new KeyshardError(
        'BELOW_FLOOR',
        `${name} of ${object.label} is ${outcome.detail}, so adding ${amount} would pass the floor of ${floor}. Nothing was changed.`,
      );
    }
    throw object.invalid(
      'write',
      `${name} ${outcome.status === 'too large' ? 'would pass the largest safe integer' : 'is not a number'}`,
    );
  }

  /** Resolves to whether there was an object. */
  async expire(ttlMs: number | undefined): Promise<boolean> {
    let existed = false;
    await this.untilApplied((form) => {
      existed = form !== 'none';
      return this.object.write({ expects: [form], commands: [expiryOf(ttlMs)], onlyRemoves: true });
    });
    return existed;
  }

  /** Resolves to whether there was an object. */
  async delete(): Promise<boolean> {
    const { object } = this;
    let deleted: Form = 'none';
    await this.untilApplied((form) => {
      deleted = form;
      return object.write({
        expects: [form],
        commands: removeObject(form, object.family.partition),
        onlyRemoves: true,
      });
    });
    if (typeof deleted === 'object') await object.noteGone(deleted);
    return deleted !== 'none';
  }

  private async untilApplied(attempt: (form: Form) => Promise<Outcome>): Promise<Outcome> {
    for (let form = this.object.family.lastForm; ;) {
      const outcome = await attempt(form);
      if (outcome.status !== 'changed') return outcome;
      form = outcome.form!;
    }
  }

  /** The form is only a guess until Redis agrees, so a value that does not fit it is not yet an error. */
  private async writeOld(form: Form, build: () => Promise<Command[]>): Promise<Outcome> {
    let misfit: unknown;
    const commands = await build().catch((error: unknown) => ((misfit = error), []));
    const outcome = await this.object.write({ expects: [form], commands });
    if (misfit && outcome.status === 'done') throw this.object.invalid('write', misfit);
    return outcome;
  }

  /** A part that has expired comes back only whole: from the patch, and from defaults for the rest. */
  private patchParts(partition: Partition, patch: Members): Command[] {
    const { defaults, ttlOf } = this.rules;
    return partition.parts.flatMap((part) => {
      const pairs = pairsInPart(partition, part, patch);
      const canRebuild = partition.fieldsOf(part)?.every((field) => patch.has(field) || defaults.has(field));
      if (pairs.length === 0 || !canRebuild) return setFields(part, pairs, 'REQUIRED');
      return [
        ...createPart(part, pairsInPart(partition, part, defaults), ttlOf(part), 'IF MISSING'),
        ...setFields(part, pairs),
      ];
    });
  }

  /** Read, change, compare and swap. Members that `edit` leaves alone keep their exact text. */
  private async rewriteJson(edit: (members: Members) => Outcome | void, ticket?: Ticket): Promise<Outcome> {
    const { object, rules } = this;
    const { form, members, digest } = await object.readOld();
    if (form !== 'string') return form === 'none' ? NOT_FOUND : { status: 'changed', form };
    const edited = edit(members);
    if (edited && edited.status !== 'done') return edited;
    const change: Change = {
      expects: [form],
      digest,
      keepsTtl: true,
      result: edited?.detail,
      commands: await storeOld(form, members, rules.hashFields),
    };
    return object.write(change, ticket);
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
