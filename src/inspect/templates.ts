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
  /** So many different segments have followed this one that they are all taken for ids. */
  isCollapsed: boolean;
}

const ANY = '*';
const MAX_DEPTH = 6;
const MAX_VARIANTS = 32;
const MAX_FIRST_SEGMENTS = 1000;
const MAX_BRANCHES = 50_000;

/** Numbers, UUIDs, hashes, dates and addresses; but not words such as v2 or oauth2. */
const LOOKS_LIKE_ID = /^\{?\d|\d.*\d|@|^.{32}/s;

function branch(): Branch {
  return { keys: 0, bytes: 0, children: new Map(), isCollapsed: false };
}

/** Groups keys by the shape of their names, such as user:*:cart, in bounded memory. */
export class Templates {
  private readonly root = branch();
  private branches = 0;

  add(name: Bytes, keys: number, bytes: number): void {
    const segments = name.split(':', MAX_DEPTH + 1);
    let at = this.root;
    for (const [depth, segment] of segments.entries())
      at = this.child(at, depth === MAX_DEPTH || LOOKS_LIKE_ID.test(segment) ? ANY : segment);
    at.keys += keys;
    at.bytes += bytes;
  }

  rows(from = this.root, path: string[] = []): TemplateRow[] {
    const own =
      from.keys > 0 || from.bytes > 0
        ? [{ template: toName(path.join(':') as Bytes), keys: from.keys, bytes: from.bytes }]
        : [];
    return own.concat([...from.children].flatMap(([segment, child]) => this.rows(child, [...path, segment])));
  }

  private child(parent: Branch, wanted: string): Branch {
    const isRoot = parent === this.root;
    if (!isRoot && parent.children.size >= MAX_VARIANTS && !parent.children.has(wanted))
      this.collapse(parent);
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
