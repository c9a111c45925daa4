import { type Bytes, toName } from '../redis/bytes';

export interface TemplateRow {
  template: string | Buffer;
  keys: number;
  bytes: number;
}

interface Branch {
  keys: number;
  bytes: number;
  children: Map<string, Branch>;
  /** A few of the strings whose last segment follows this one. */
  strings?: Bytes[];
  /** So many different segments have followed this one that they are all taken for ids. */
  isCollapsed: boolean;
}

const ANY = '*';
const MAX_DEPTH = 6;
const MAX_VARIANTS = 32;
const MAX_FIRST_SEGMENTS = 1000;
const EXAMPLES = 3;
const MAX_BRANCHES = 50_000;

/** Numbers, UUIDs, hashes, dates and addresses; but not words such as v2 or oauth2. */
const LOOKS_LIKE_ID = /^\{?\d|\d.*\d|@|^.{32}/s;

function segmentsOf(name: Bytes): string[] {
  return name
    .split(':', MAX_DEPTH + 1)
    .map((segment, depth) => (depth === MAX_DEPTH || LOOKS_LIKE_ID.test(segment) ? ANY : segment));
}

function branch(): Branch {
  return { keys: 0, bytes: 0, children: new Map(), isCollapsed: false };
}

/** Groups keys by the shape of their names, such as user:*:cart, in bounded memory. */
export class Templates {
  private readonly root = branch();
  private branches = 0;

  add(name: Bytes, keys: number, bytes: number, isString = false): void {
    let [parent, at] = [this.root, this.root];
    for (const segment of segmentsOf(name)) [parent, at] = [at, this.child(at, segment)];
    at.keys += keys;
    at.bytes += bytes;
    if (isString && (parent.strings ??= []).length < EXAMPLES) parent.strings.push(name);
  }

  /** For a name that has been added. */
  templateOf(name: Bytes): Bytes {
    return this.pathTo(name)
      .map(([segment]) => segment)
      .join(':') as Bytes;
  }

  /** Some other strings whose names differ from this one's only after the last colon. */
  stringsBeside(name: Bytes): Bytes[] {
    const stemOf = (key: Bytes): string => key.slice(0, key.lastIndexOf(':'));
    return (
      this.pathTo(name)
        .at(-2)?.[1]
        ?.strings?.filter((other) => other !== name && stemOf(other) === stemOf(name)) ?? []
    );
  }

  rows(from = this.root, path: string[] = []): TemplateRow[] {
    const own =
      from.keys > 0 || from.bytes > 0
        ? [{ template: toName(path.join(':') as Bytes), keys: from.keys, bytes: from.bytes }]
        : [];
    return own.concat([...from.children].flatMap(([segment, child]) => this.rows(child, [...path, segment])));
  }

  private pathTo(name: Bytes): [string, Branch | undefined][] {
    let at: Branch | undefined = this.root;
    return segmentsOf(name).map((wanted) => {
      const segment = at?.children.has(wanted) ? wanted : ANY;
      return [segment, (at = at?.children.get(segment))];
    });
  }

  private child(parent: Branch, wanted: string): Branch {
    const isRoot = parent === this.root;
    if (!isRoot && parent.children.size >= MAX_VARIANTS && !parent.children.has(wanted)) {
      this.collapse(parent);
    }
    const isFull = this.branches >= MAX_BRANCHES || (isRoot && parent.children.size >= MAX_FIRST_SEGMENTS);
    const segment = parent.isCollapsed || (isFull && !parent.children.has(wanted)) ? ANY : wanted;
    let child = parent.children.get(segment);
    if (!child) {
      parent.children.set(segment, (child = branch()));
      this.branches++;
    }
    return child;
  }

  private collapse(parent: Branch): void {
    const { children } = parent;
    [parent.children, parent.isCollapsed] = [new Map<string, Branch>(), true];
    for (const child of children.values()) this.merge(child, this.child(parent, ANY));
  }

  private merge(from: Branch, into: Branch): void {
    this.branches--;
    into.keys += from.keys;
    into.bytes += from.bytes;
    for (const [segment, child] of from.children) this.merge(child, this.child(into, segment));
  }
}
