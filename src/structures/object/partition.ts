import { invalidArgument, onlyKnownOptions, wholeNumber } from '../../arguments';
import { FORMATS, parseRecord, unreadable } from '../../layout/formats';
import { OBJECT_MARKER } from '../../layout/kinds';
import { type Bytes, nameToBytes, toBytes, toText } from '../../redis/bytes';

export const HOT = 'hot';
export const COLD = 'cold';

export interface PartDefinition<Field extends string = string> {
  fields: readonly Field[];
  /** This part expires that long after `set`, or with the whole object if that is sooner. */
  ttlMs?: number;
}

/** Checks the prefix of a family of objects, and returns it with its colon. */
export function checkPrefix(prefix: unknown): Bytes {
  const bytes = nameToBytes('prefix', prefix);
  if (bytes === '') throw invalidArgument('prefix is empty; fill it in.');
  if (bytes.endsWith(':')) {
    throw invalidArgument("Give the prefix without its colon: 'product' stands for product:<id>.");
  }
  return `${bytes}:` as Bytes;
}

function checkPart(name: string, part: PartDefinition): void {
  if (!/^[A-Za-z][\w-]*$/.test(name) || name === HOT || name === COLD) {
    throw invalidArgument(
      `A part's name is letters, digits, _ and -, and is not "hot" or "cold"; ${JSON.stringify(name)} is not.`,
    );
  }
  onlyKnownOptions(`The part ${name}`, part, ['fields', 'ttlMs']);
  if (part.ttlMs !== undefined) wholeNumber('ttlMs', part.ttlMs, 1);
}

function checkFields(part: string, fields: unknown): void {
  const isList =
    Array.isArray(fields) && fields.length > 0 && fields.every((field) => typeof field === 'string');
  if (!isList) throw invalidArgument(`The ${part} fields must be a list of one or more names.`);
}

/** Which part each field is in. Fields that are not named are in the cold part. */
export class Partition {
  /** The names of the parts in order, with the cold one last. */
  readonly parts: readonly string[];
  /** Stored with each object, so that one written under another partition is still read rightly. */
  readonly marker: Bytes;
  private readonly partByField = new Map<string, string>();

  /**
   * `stored` is the marker that was read from an object, if any. It is kept as it is, whatever its format, since
   * scripts compare markers byte for byte.
   */
  private constructor(
    private readonly fieldsByPart: Readonly<Record<string, readonly string[]>>,
    stored?: Bytes,
  ) {
    const named = Object.keys(fieldsByPart).sort();
    this.parts = [...named, COLD];
    for (const part of named) {
      for (const field of fieldsByPart[part]!) {
        if (this.partByField.has(field)) {
          throw invalidArgument(
            `The field ${JSON.stringify(field)} is listed twice. It can be in only one part.`,
          );
        }
        this.partByField.set(field, part);
      }
    }
    const parts = Object.fromEntries(named.map((part) => [part, fieldsByPart[part]!.toSorted()]));
    this.marker = stored ?? toBytes(OBJECT_MARKER + JSON.stringify({ format: FORMATS.object, parts }));
  }

  /** From a user's options, which it checks. */
  static define(
    hot: readonly string[] | undefined,
    parts: Readonly<Record<string, PartDefinition>> = {},
  ): Partition {
    const fieldsByPart: Record<string, readonly string[]> = {};
    for (const [name, part] of Object.entries(parts)) {
      checkPart(name, part);
      fieldsByPart[name] = part.fields;
    }
    if (hot !== undefined) fieldsByPart[HOT] = hot;
    const lists = Object.entries(fieldsByPart);
    if (lists.length === 0) throw invalidArgument('Name the `hot` fields, or some `parts`.');
    for (const [name, fields] of lists) checkFields(name, fields);
    return new Partition(fieldsByPart);
  }

  /** From the marker of a stored object. `label` names that object in an error. */
  static fromMarker(marker: Bytes, label: string): Partition {
    const record = parseRecord<{ format: number; parts: Record<string, string[]> }>(
      'object',
      toText(marker).slice(OBJECT_MARKER.length),
      label,
      ({ parts }) => Object.values(parts).every(Array.isArray),
    );
    return new Partition(record?.parts ?? unreadable(label, 'list of parts'), marker);
  }

  partOf(field: string): string {
    return this.partByField.get(field) ?? COLD;
  }

  /** Undefined for the cold part, whose fields are not known in advance. */
  fieldsOf(part: string): readonly string[] | undefined {
    return Object.hasOwn(this.fieldsByPart, part) ? this.fieldsByPart[part] : undefined;
  }
}
